import re
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from hca_emu.explore.reruns import Reruns

SOURCE = Path(__file__).with_name("programs") / "flawed.c"
EXAMPLE = Path(__file__).parents[2] / "examples" / "ctest"


def line_of(comment):
    return f"flawed.c:{SOURCE.read_text().split(f'/* {comment} */')[0].count(chr(10)) + 1} "


def repeat(hca_emu, report, status):
    return hca_emu(*shlex.split(re.search("Repeat: hca-emu (.*)", report)[1]), status=status).stderr


def test_a_program_that_gives_up_cleanly_passes_and_its_loop_is_failed_three_times(hca_emu, flawed):
    result = hca_emu("sweep", "-j2", "--", flawed, "loops_and_gives_up_cleanly", status=0)
    assert re.findall(r"alloc_pd number (\d+) .*: exit 1", result.stderr) == ["1", "2", "50"]
    assert result.stdout == "4 calls failed in turn: no findings\n"


def test_a_crash_is_found_even_if_the_command_ignores_it(hca_emu, flawed):
    report = hca_emu("sweep", "--", "sh", "-c", f"{flawed} trusts_the_result & wait", status=1).stdout
    crash, failed = report.splitlines()[:2]
    assert re.match(f"crash: flawed on node0 died of SIGSEGV at .*{line_of('the crash')}", crash)
    assert re.match(f"  Failed: alloc_pd number 1 of flawed on node0, at .*{line_of('the failed call')}", failed)
    assert report.endswith(": 1 finding\n")
    assert crash in repeat(hca_emu, report, status=1)


def test_a_hang_is_reported_with_the_last_call(hca_emu, flawed):
    report = hca_emu("sweep", "--timeout", 2, "--", flawed, "waits_for_ever", status=1).stdout
    assert report.startswith("hang: the command was still running after 2 s\n  flawed on node0 last called alloc_pd")
    assert "--timeout 2 " in report


def test_a_sanitizer_report_is_found_even_if_the_output_is_thrown_away(hca_emu, build):
    script = f"{build('flawed', '-g', '-fsanitize=address')} frees_twice 2>/dev/null; true"
    report = hca_emu("sweep", "--", "sh", "-c", script, status=1).stdout
    assert re.match(r"sanitizer: flawed on node0 reported:.*double-free.*in frees_twice.*: 1 finding\n", report, re.S)


@pytest.mark.parametrize("ending", ["kill $!; wait", "true"])
def test_a_server_that_is_told_to_stop_leaks_only_if_it_tidies_badly(run, flawed, ending):
    script = f"{flawed} dies_of_sigterm & a=$!; {flawed} exits_on_sigterm & b=$!; {flawed} tidies_badly_on_sigterm &"
    script += f" hca-emu ctl wait call alloc_pd --count 3; {ending.replace('$!', '$a $b $!')}"
    (leak,) = re.findall("leak: .*", run("sh", "-c", script, options=["--check"], status=1).stderr)
    assert line_of("the forgotten PD") in leak


def test_a_child_that_leaves_by_underscore_exit_leaks_and_a_later_kill_does_not_excuse_it(run, flawed):
    script = f"trap '' TERM; {flawed} child_leaks; kill 0"
    assert "left a context, made by open_device" in run("sh", "-c", script, options=["--check"], status=1).stderr


def test_a_python_program_is_told_its_own_line(run, tmp_path):
    lines = ["import os", "from pyverbs.device import Context", "context = Context(name='hca0')", "os._exit(0)"]
    (tmp_path / "ulp.py").write_text("\n".join(lines))
    result = run(sys.executable, tmp_path / "ulp.py", options=["--check"], status=1)
    assert f"made by open_device at {tmp_path}/ulp.py:3" in result.stderr


@pytest.mark.parametrize(
    ("command", "complaint"), [("false", "must succeed"), ("true", "nothing to sweep"), ("./none", "cannot run ./none")]
)
def test_a_command_that_cannot_be_swept_is_no_pass_and_no_finding(hca_emu, command, complaint):
    assert complaint in hca_emu("sweep", "--", command, status=2).stderr


def test_a_bad_option_is_no_finding_either(hca_emu):
    assert "perhaps reg_mr was meant" in hca_emu("sweep", "--also", "regmr", "--", "true", status=2).stderr


RDMA_CM = "rdma_server & hca-emu ctl wait listener; HCA_EMU_HOST=node1 rdma_client -s 127.0.10.1; wait"
TCP = "ibv_rc_pingpong -p {0} & hca-emu ctl wait listener --tcp {0}; HCA_EMU_HOST=node1 ibv_rc_pingpong; wait"


@pytest.mark.parametrize(
    ("script", "fault"),
    [(TCP, "create_cq host=node1"), (RDMA_CM, "create_cq host=node1"), (RDMA_CM, "open_device host=node0")],
    ids=["tcp", "rdma_cm", "the server rejects and listens on"],
)
def test_waiting_for_a_server_whose_client_gave_up_is_no_hang(script, fault):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        script = script.format(unused.getsockname()[1])
    with Reruns([], ["sh", "-c", script], timeout=1000) as trials:
        trial = trials.run([f"fail {fault}"])
    assert (trial.findings, "only servers that wait" in trial.output) == ([], True)


def cmake(directory, *options):
    for words in (["-S", EXAMPLE, "-B", directory, *options], ["--build", directory]):
        subprocess.run(["cmake", *words], check=True, capture_output=True)


@pytest.mark.timeout(300)
def test_the_example_passes_under_ctest_and_its_leaky_server_does_not(run, tmp_path):
    cmake(tmp_path)
    subprocess.run(["ctest", "--test-dir", tmp_path, "--output-on-failure"], check=True)
    cmake(tmp_path, "-DLEAKY=ON")
    options = ["--check", "--fault", "fail reg_mr program=server"]
    errors = run("sh", EXAMPLE / "echo.sh", options=options, cwd=tmp_path, status=1).stderr
    (leak,) = re.findall("leak: .*", errors)
    assert re.match(r"leak: server on node0 left CQ .* at .*connection.c:\d+ in connection_open, from", leak)
