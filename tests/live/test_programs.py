"""Each CASE in programs/*.c is a test. It fails by printing the check that did not hold."""

import re
import signal
from pathlib import Path

import pytest


def cases_of(name):
    source = Path(__file__).with_name("programs") / f"{name}.c"
    return pytest.mark.parametrize("case", re.findall(r"CASE\((\w+)\)", source.read_text()))


@cases_of("descriptors")
def test_descriptors(run, build, case):
    assert run(build("descriptors"), case, silence="events-unacknowledged").stderr == ""


@cases_of("channels")
def test_channels(run, build, case):
    run(build("channels"), case)


@cases_of("files")
@pytest.mark.parametrize("flags", ["", "-O2 -D_FORTIFY_SOURCE=2 -D_FILE_OFFSET_BITS=64"], ids=["plain", "fortified"])
def test_files(run, build, case, flags):
    assert run(build("files", *flags.split()), case).stderr == ""


@cases_of("rdma_cm")
def test_rdma_cm(run, build, case):
    assert run(build("rdma_cm"), case).stderr == ""


@cases_of("umad")
def test_umad(run, build, case):
    assert run(build("umad"), case).stderr == ""


@cases_of("misuse")
def test_misuse(run, build, case):
    run(build("misuse"), case)


@cases_of("peers")
def test_peers(run, build, case):
    assert run(build("peers"), case, silence="events-unacknowledged").stderr == ""


@cases_of("processes")
def test_processes(run, build, case):
    assert run(build("processes"), case, options=["--set", "max_pd=8"]).stderr == ""


@cases_of("verbs")
def test_verbs(run, build, case):
    assert run(build("verbs"), case).stderr == ""


def test_a_program_whose_supervisor_is_killed_gets_device_fatal(run, build, monkeypatch, tmp_path_factory):
    monkeypatch.setenv("TMPDIR", str(tmp_path_factory.mktemp("t")))
    result = run(build("descriptors"), "outlive_the_supervisor", status=-signal.SIGKILL)
    assert (result.stdout, result.stderr) == ("survived\n", "")


def test_a_wait_for_a_mad_ends_when_the_supervisor_is_killed(run, build, monkeypatch, tmp_path_factory):
    monkeypatch.setenv("TMPDIR", str(tmp_path_factory.mktemp("t")))
    result = run(build("umad"), "outlive_the_supervisor", status=-signal.SIGKILL)
    assert (result.stdout, result.stderr) == ("survived\n", "")


def test_a_program_built_with_asan_starts_and_finds_no_fault_in_the_shim(run, build):
    program = build("descriptors", "-fsanitize=address")
    assert run(program, "unread_events_vanish_with_their_object").stderr == ""


def check_mistakes_are_explained(stderr):
    busy, lost, early = re.split(r"^hca-emu: ", stderr, flags=re.MULTILINE)[1:]
    assert re.match(r"verbs\[\d+\] on node0: cannot .*PD.*\(EBUSY\)", busy)
    assert re.match(r".* at node0 .*RETRY_EXC_ERR.\n  Why: 8 attempts were dropped.*RESET", lost)
    assert re.match(r"cannot post.* at node1 \(EINVAL\).\n  Why: .*RESET", early)


def test_the_last_explanations_are_printed_when_the_command_fails(run, build):
    check_mistakes_are_explained(
        run("sh", "-c", f"{build('verbs')} make_mistakes; exit 3", status=3, silence="all").stderr
    )


def test_explanations_are_streamed_with_v(run, build):
    check_mistakes_are_explained(run(build("verbs"), "make_mistakes", options=["-v"], silence="all").stderr)


def test_a_command_that_succeeds_gets_no_explanations(run, build):
    assert run(build("verbs"), "make_mistakes", silence="all").stderr == ""
