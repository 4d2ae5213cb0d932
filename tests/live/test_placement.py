"""When, and in what order, a message's bytes appear in memory."""

import pytest
from live.test_programs import cases_of


@pytest.fixture
def play(run, build):
    return lambda case, size=0, *options: run(build("placement", "-O2"), case, str(size), options=options)


@cases_of("placement")
def test_order(play, case):
    assert play(case).stderr == ""


@pytest.mark.parametrize("transport", ["rc", "rc_srq", "uc"])
@pytest.mark.parametrize(("size", "when"), [(32, "at poll"), (33, "on arrival"), (4096, "on arrival")])
def test_only_what_mlx5_scatters_to_the_cqe_waits_for_the_poll(play, transport, size, when):
    assert play(transport, size).stdout == f"{when}\n"


@pytest.mark.parametrize("transport", ["xrc", "ud", "ud_srq"])
@pytest.mark.parametrize("size", [1, 1024])
def test_other_transports_never_wait_for_the_poll(play, transport, size):
    assert play(transport, size).stdout == "on arrival\n"


def test_a_multicast_and_its_header_do_not_wait_for_the_poll(play):
    assert play("multicast", 8, "--link=roce").stdout == "on arrival\n"


@pytest.mark.parametrize(
    ("options", "size", "when"),
    [
        ("--profile=mlx5", 32, "at poll"),
        ("--profile=mlx4", 1, "on arrival"),
        ("--profile=mthca", 1, "on arrival"),
        ("--profile=ehca", 1, "on arrival"),
        ("--set=scatter_to_cqe=64", 64, "at poll"),
    ],
)
def test_scatter_to_cqe_follows_the_profile(play, options, size, when):
    assert play("rc", size, options).stdout == f"{when}\n"


@pytest.mark.parametrize("case", ["short_receive", "read_only_receive"])
def test_a_bad_datagram_receive_breaks_its_qp_on_arrival(play, case):
    assert play(case, 100).stderr == ""


@pytest.mark.parametrize("size", [8, 32, 1024])
def test_teardown_writes_no_unpolled_message(play, size):
    assert play("teardown_after_free", size).stderr == ""


def test_a_message_in_its_cqe_is_reported_and_not_written_once_its_region_has_gone(play):
    assert "the 8 bytes that came in its CQE never reached the buffer" in play("poll_after_deregistration", 8).stderr


def test_a_message_that_is_in_its_buffer_may_be_polled_once_its_region_has_gone(play):
    assert play("poll_after_deregistration", 33).stderr == ""


@pytest.mark.parametrize("size", [8, 32])
def test_a_message_in_its_cqe_outlasts_another_qp_of_its_cq(play, size):
    assert play("poll_after_another_qp_goes", size).stdout == "at poll\n"
