"""A region keeps its pages when the program gives them up, and using it then is a finding."""

import re
import subprocess
from pathlib import Path

import pytest
from live.test_programs import cases_of

PROGRAMS = Path(__file__).with_name("programs")
SOURCE = (PROGRAMS / "regions.c").read_text().splitlines()


def marks(stderr):
    """The comments on the lines that the findings name."""
    return {SOURCE[int(line) - 1].rpartition("/* ")[2][:-3] for line in re.findall(r"regions\.c:(\d+)", stderr)}


@cases_of("regions")
def test_the_device_keeps_the_old_pages_and_their_use_is_reported(run, build, case):
    stderr = run(build("regions", "-g"), case, options=["--strict"] * case.startswith("correct")).stderr
    if case.startswith("correct"):
        assert "finding" not in stderr
    else:
        assert set(re.findall(r"finding ([\w-]+)", stderr)) == {"region-unmapped"}
        assert marks(stderr) == {"registered", "used"} | (set() if "ended" in case else {"gone"})


def test_what_linux_cannot_pin_is_refused_with_its_address_and_the_reason(run, build):
    result = run(build("regions", "-g"), "correct_refusal_of_what_cannot_be_pinned", options=["-v"])
    assert {line in result.stderr for line in result.stdout.splitlines()} == {True}


@pytest.mark.parametrize("case", ["freed", "unmapped", "discarded"])
def test_it_holds_under_address_sanitizer(run, build, case):
    program = build("regions", "-g", "-fsanitize=address")
    stderr = run("env", "ASAN_OPTIONS=detect_leaks=0:quarantine_size_mb=0", program, case).stderr
    assert marks(stderr) == {"registered", "used", "gone"}


@pytest.mark.parametrize("case", ["mapped_over", "replaced_while_in_use", "on_the_stack_of_a_thread_that_ended"])
def test_it_holds_under_thread_sanitizer(run, build, case):
    assert "region-unmapped" in run(build("regions", "-g", "-fsanitize=thread"), case).stderr


@pytest.mark.parametrize("case", ["freed", "trimmed_from_the_heap", "discarded"])
def test_it_holds_when_ucx_hooks_the_same_functions(run, build, tmp_path, case):
    hooks = tmp_path / "hooks.so"
    libraries = ["-Wl,--no-as-needed", "-l:libucm.so.0", "-l:libucs.so.0"]
    subprocess.run(["cc", "-shared", "-fPIC", "-o", hooks, PROGRAMS / "ucx_hooks.c", *libraries], check=True)
    script = f"LD_PRELOAD={hooks}:$LD_PRELOAD {build('regions', '-g')} {case}"
    assert marks(run("sh", "-c", script).stderr) == {"registered", "used", "gone"}
