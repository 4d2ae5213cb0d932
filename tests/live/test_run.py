"""hca-emu run and hca-emu ctl, as a shell sees them."""

import json
import os
import pty
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest


def state_of(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]


def wait_until(condition):
    while not condition():
        time.sleep(0.005)


def status_after(run, commands, options=()):
    return json.loads(run("sh", "-ec", f"{commands}; hca-emu ctl status --json", options=options).stdout)


def port_states(status):
    return [host["devices"][0]["ports"][0]["state"] for host in status["hosts"]]


@pytest.mark.parametrize(("script", "status"), [("exit 42", 42), ("kill -SEGV $$", -11), ("kill -PIPE $$", -13)])
def test_it_ends_as_the_command_did(run, script, status):
    assert run("sh", "-c", f"ulimit -c 0; {script}", status=status).stderr == ""


@pytest.mark.parametrize(("command", "status"), [("no-such-program", 127), ("/", 126)])
def test_a_command_that_cannot_start_is_reported_as_a_shell_would(run, command, status):
    assert run(command, status=status).stderr.startswith(f"hca-emu: cannot run {command}: ")


@pytest.mark.parametrize("name", ["TERM", "INT", "HUP", "USR1"])
def test_a_signal_is_passed_on(start, name):
    process = start("sh", "-c", f"trap 'exit 9' {name}; echo ready; sleep 600 & wait")
    process.stdout.readline()
    process.send_signal(getattr(signal, f"SIG{name}"))
    assert process.wait() == 9


def test_no_process_or_file_is_left_behind(run, monkeypatch, tmp_path_factory):
    directory = tmp_path_factory.mktemp("t")
    monkeypatch.setenv("TMPDIR", str(directory))
    stubborn = "trap '' TERM; sleep 600 > /dev/null & echo $!"
    result = run("sh", "-c", 'stat -c %a "${HCA_EMU_SOCKET%/*}"; sleep 600 & echo $!; setsid sh -c "$0"', stubborn)
    mode, *pids = result.stdout.split()
    assert mode == "700"
    assert [Path("/proc", pid).exists() for pid in pids] == [False, False]
    assert list(directory.iterdir()) == []


def test_background_jobs_of_a_shell_that_execs_it_are_left_alone():
    script = "sleep 600 > /dev/null & echo $!; exec hca-emu run -- true"
    pid = int(subprocess.check_output(["sh", "-c", script]))
    assert state_of(pid) in "RS"
    os.kill(pid, signal.SIGKILL)


def test_an_idle_run_waits_with_no_timeout(start):
    process = start("ibv_asyncwatch")
    process.stdout.readline()
    wait_until(lambda: state_of(process.pid) == "S")
    switches = re.compile(r"^voluntary_ctxt_switches.*", re.MULTILINE)
    status = Path(f"/proc/{process.pid}/status")
    before = switches.findall(status.read_text())
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(0.3)
    assert switches.findall(status.read_text()) == before
    process.terminate()
    process.wait()


class Terminal:
    """An interactive bash on a pseudo-terminal."""

    def __init__(self):
        self.fd, theirs = pty.openpty()
        argv = ["setsid", "--ctty", "bash", "--norc", "-i"]
        environment = os.environ | {"PS1": "prompt> ", "HISTFILE": "/dev/null"}
        self.shell = subprocess.Popen(argv, stdin=theirs, stdout=theirs, stderr=theirs, env=environment)
        os.close(theirs)
        self.unread = ""
        self.type("", "prompt> ")

    def type(self, keys, answer):
        os.write(self.fd, keys.encode())
        while not (match := re.search(answer, self.unread, re.DOTALL)):
            self.unread += os.read(self.fd, 4096).decode()
        self.unread = self.unread[match.end() :]
        return match


@pytest.fixture
def terminal():
    terminal = Terminal()
    yield terminal
    os.close(terminal.fd)
    terminal.shell.wait()


def test_ctrl_z_and_fg_work_and_ctrl_c_arrives_once(terminal, tmp_path):
    (tmp_path / "listen.py").write_text("""
import signal
wanted = {signal.SIGINT, signal.SIGCONT, signal.SIGUSR1}
signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
print("listening")
while (got := signal.sigwaitinfo(wanted)).si_signo != signal.SIGUSR1:
    print(signal.Signals(got.si_signo).name, "from", got.si_pid)
""")
    terminal.type(f"hca-emu run -- {sys.executable} {tmp_path}/listen.py\n", "listening")
    terminal.type("\x1a", "Stopped.*prompt> ")
    terminal.type("fg\n", "SIGCONT")
    terminal.type("\x03", "SIGINT from 0")
    os.kill(os.tcgetpgrp(terminal.fd), signal.SIGUSR1)
    assert "SIGINT" not in terminal.type("", ".*prompt> ")[0]


def test_an_interactive_shell_inside_has_job_control(terminal):
    terminal.type("hca-emu run -- env PS1='in''ner> ' bash --norc -i\n", "inner> ")
    terminal.type("ibv_asyncwatch\n", "async event FD")
    terminal.type("\x1a", "Stopped.*inner> ")
    terminal.type("kill -KILL %1; wait; ibv_devices\n", "hca0.*inner> ")
    terminal.type("exit 5\n", "prompt> ")
    assert terminal.type("echo status=$?\n", r"status=(\d+)")[1] == "5"


def test_hca_emu_host_picks_the_host(run):
    script = "for host in '' node0 node2; do HCA_EMU_HOST=$host ibv_devinfo | grep port_lid; done"
    default, first, third = run("sh", "-c", script, options=["--hosts", "3"]).stdout.splitlines()
    assert default == first != third


def test_an_unknown_host_is_named_with_the_known_ones(run, monkeypatch):
    message = r"no host 'node7'.*node0 and node1"
    assert re.search(message, run("sh", "-c", "! HCA_EMU_HOST=node7 ibv_devices").stderr)
    assert re.search(message, run("hca-emu", "ctl", "device", "node7", "fail", status=1).stderr)
    monkeypatch.setenv("HCA_EMU_HOST", "node7")
    assert re.search(message, run("true", status=1).stderr)


def test_options_shape_the_device(run):
    options = ["--profile", "mlx5", "--set", "max_qp_wr=77", "--device-name", "mlx5_0"]
    text = run("ibv_devinfo", "-v", options=options).stdout
    assert re.search(r"hca_id:\s+mlx5_0.*vendor_id:\s+0x02c9.*max_qp_wr:\s+77\n", text, re.DOTALL)


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        (["--profile", "mlx9"], 1, "mlx9"),
        (["--set", "max_qps=1"], 1, "did you mean max_qp"),
        (["--device-name", "a/b"], 1, "device name"),
        (["--hosts", "0"], 2, "--hosts"),
        (["--sm-delay", "nan"], 2, "nan"),
        (["--sm", "none", "--sm-delay", "1"], 2, "--sm none"),
    ],
)
def test_a_bad_option_is_refused_before_the_command_starts(run, options, status, message):
    result = run("echo", "started", options=options, status=status)
    assert message in result.stderr
    assert "Traceback" not in result.stderr
    assert result.stdout == ""


def test_a_link_is_down_or_active_again_when_ctl_returns(run):
    down = "hca-emu ctl link node1 down"
    assert port_states(status_after(run, down)) == ["ACTIVE", "DOWN"]
    assert port_states(status_after(run, f"{down}; hca-emu ctl link node1 up")) == ["ACTIVE", "ACTIVE"]


def test_ports_stay_in_init_while_no_sm_runs(run):
    assert port_states(status_after(run, "true", ["--sm", "none"])) == ["INIT", "INIT"]
    assert port_states(status_after(run, "hca-emu ctl sm start", ["--sm", "none"])) == ["ACTIVE", "ACTIVE"]
    flap = "hca-emu ctl sm stop; hca-emu ctl link node1 down; hca-emu ctl link node1 up"
    assert port_states(status_after(run, flap)) == ["ACTIVE", "INIT"]


def test_a_program_hears_of_a_flap_and_of_a_fatal_error(start):
    script = "ibv_asyncwatch & read go; for change in 'link node0 down' 'link node0 up' 'device node0 fail'; do "
    process = start("sh", "-c", script + "hca-emu ctl $change; done; read end")
    process.stdout.readline()
    print(file=process.stdin, flush=True)
    for event in ("PORT_ERR", "PORT_ACTIVE", "DEVICE_FATAL"):
        assert any(event in line for line in process.stdout)
    process.communicate("\n")


def test_status_shows_what_each_process_holds(start):
    process = start("sh", "-c", "ibv_asyncwatch & read go; hca-emu ctl status")
    process.stdout.readline()
    assert re.search(r"node0\n.*port 1: ACTIVE.*ibv_asyncwatch\[\d+\]: 1 ", process.communicate("\n")[0], re.DOTALL)


def test_ctl_outside_a_run_says_so():
    result = subprocess.run([sys.executable, "-m", "hca_emu", "ctl", "status"], capture_output=True, text=True)
    assert result.returncode == 1
    assert "only inside a run" in result.stderr


def test_a_run_inside_a_run_has_its_own_fabric(run):
    result = run("hca-emu", "run", "--device-name", "inner0", "--", "ibv_devices")
    assert "inner0" in result.stdout
    assert "hca0" not in result.stdout


def test_a_malformed_request_is_refused_and_the_run_goes_on(run):
    script = """
import os, socket, struct
connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
connection.connect(os.environ["HCA_EMU_SOCKET"])
destroy = b"destroy\\0" + struct.pack("=QB", 1, 0)
for request in (b"\\xff", b"close", b"join", destroy[:-1], destroy, destroy[:-1] + b"x", b"control\\0\\0[1"):
    connection.send(b"\\0" + request)
    assert connection.recv(4096).startswith(struct.pack("q", -22) + b"cannot answer"), request
os.execlp("ibv_devices", "ibv_devices")
"""
    assert "hca0" in run(sys.executable, "-c", script).stdout


@pytest.fixture
def run_copy(tmp_path):
    """Run a copy of the package that lies in a directory with an awkward name, after `change` has had it."""
    import hca_emu._engine._binding as binding

    import hca_emu

    package = tmp_path / "site packages" / "hca_emu"
    shutil.copytree(Path(hca_emu.__file__).parent, package)
    shutil.copytree(Path(binding.__file__).parent, package / "_engine", dirs_exist_ok=True)
    # -S keeps an editable install's import hook away.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(package.parent), *sys.path])}
    argv = [sys.executable, "-SP", "-m", "hca_emu", "run", "--", "ibv_devices"]

    def run_copy(change=lambda package: None):
        change(package)
        return subprocess.run(argv, env=environment, capture_output=True, text=True)

    return run_copy


def test_it_works_from_a_path_with_a_space(run_copy):
    assert "hca0" in run_copy().stdout


def test_a_build_without_the_shim_says_how_to_mend_it(run_copy):
    result = run_copy(lambda package: (package / "_engine" / "libhca_verbs.so").unlink())
    assert result.returncode == 1
    assert re.search(r"apt-get install libibverbs-dev\n  pip install --force-reinstall", result.stderr)
