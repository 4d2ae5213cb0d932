"""Each test has a quick size, and a long one for `make stress`."""

import os

import pytest

# Few enough that objects which dead processes leaked would soon be missed.
SMALL_POOLS = [word for name in ("qp", "cq", "mr", "pd", "srq", "ah") for word in ("--set", f"max_{name}=40")]
TSAN = ("-g", "-O1", "-fsanitize=thread")


@pytest.fixture
def stress(run, build, is_long):
    def stress(program, case, quick, long, options=SMALL_POOLS, prefix=()):
        print(run(*prefix, build(program), case, str(long if is_long else quick), options=options).stdout)

    return stress


@pytest.fixture
def under_tsan(run, build, is_long, request):
    """With --tsan-shim, the engine and the shim are instrumented too."""
    shim = request.config.getoption("--tsan-shim")
    # Naming a report's frames opens files, and an instrumented open() can deadlock there. addr2line names them.
    prefix = ["env", f"LD_PRELOAD={shim}", "TSAN_OPTIONS=symbolize=0"] if shim else []
    if "libasan" in os.environ.get("LD_PRELOAD", ""):
        pytest.skip("a process can have only one of the two sanitizers")
    rounds = "20000" if is_long else "2000" if shim else "200"
    return lambda case, **keywords: run(*prefix, build("threads", *TSAN), case, rounds, **keywords)


def test_kills_and_stops(stress):
    stress("storm", "survivors_carry_on_and_nothing_leaks", 40, 1000)


@pytest.mark.parametrize("cores", [1, 2])
def test_an_epoll_server_on_a_blocking_channel(stress, cores):
    pinned = ("taskset", "-c", ",".join(map(str, sorted(os.sched_getaffinity(0))[:cores])))
    stress("epoll_server", "every_wake_up_has_an_event_and_none_is_lost", 20, 1000, prefix=pinned)


def test_killed_datagram_senders(stress):
    stress("endurance", "an_srq_loses_no_receive_to_killed_datagram_senders", 40, 500)


@pytest.mark.parametrize(("things", "long"), [("objects", 10000), ("processes", 1500), ("connections", 2000)])
def test_memory_stays_flat(stress, things, long):
    stress("endurance", f"{things}_come_and_go", 40, long)


def test_memory_stays_flat_while_a_sender_is_stopped_inside_a_post(stress):
    stress("endurance", "objects_come_and_go_while_a_sender_is_stopped", 200, 5000)


def test_more_pollers_than_cores(stress):
    stress("endurance", "more_pollers_than_cores_make_progress", 200, 5000)


def test_threads_on_shared_queues(stress):
    stress("threads", "every_message_arrives_once_and_whole", 1000, 100000)


def test_thread_sanitizer_reports_nothing_of_ours(under_tsan):
    assert "ThreadSanitizer" not in under_tsan("every_message_arrives_once_and_whole").stderr


def test_thread_sanitizer_still_finds_the_programs_own_race(under_tsan):
    assert under_tsan("make_a_race_of_its_own", status=66).stderr.count("WARNING: ThreadSanitizer") == 1
