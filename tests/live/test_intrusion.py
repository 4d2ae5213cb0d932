"""The preloaded libraries leave a program's process to the program. See programs/intrusion.c."""

import re
import signal
from pathlib import Path

import pytest

CASES = re.findall(r"CASE\((\w+)\)", (Path(__file__).with_name("programs") / "intrusion.c").read_text())


@pytest.mark.parametrize("checked", [False, True], ids=["plain", "strict-and-traced"])
@pytest.mark.parametrize("case", CASES)
def test_the_process_stays_the_programs(run, build, case, checked):
    options = ["--strict", "--trace", "trace.jsonl"] if checked else []
    assert run(build("intrusion"), case, options=options, silence="all").stderr == ""


def test_mlockall_needs_no_proc_in_a_program_without_verbs(run, build):
    run(build("intrusion"), "mlockall_without_proc")


def test_a_handler_may_exit_under_valgrind(run, build):
    assert run("valgrind", "-q", build("intrusion"), "exit_during_a_query", silence="all").stderr == ""


def test_a_poll_fails_once_the_supervisor_is_killed(run, build, monkeypatch, tmp_path_factory):
    monkeypatch.setenv("TMPDIR", str(tmp_path_factory.mktemp("t")))
    result = run(build("intrusion"), "poll_without_a_supervisor", status=-signal.SIGKILL)
    assert (result.stdout, result.stderr) == ("told\n", "")
