"""Runs in the places where CI and debugging put them: sandboxes, small containers, debuggers, and side by side."""

import contextlib
import os
import re
import socket
import subprocess
from pathlib import Path

import pytest
from live.pair import free_port

from hca_emu.testing.live import LiveFabric

YAMA = Path("/proc/sys/kernel/yama/ptrace_scope")
VALGRIND = (
    "valgrind -q --error-exitcode=9 --leak-check=full --errors-for-leak-kinds=definite --show-leak-kinds=definite"
)
SOON = ["--timeout", "40"]  # A leak check that read the whole arena would take all the memory.
RPING = "{0} rping -s -C 2 & hca-emu ctl wait listener; HCA_EMU_HOST=node1 {0} rping -c -a 127.0.10.1 -C 2; wait $!"


@pytest.fixture
def transfers(build):
    return build("across", "-g", "-O1"), "every_operation"


@pytest.fixture
def _namespaces():
    if subprocess.run(["unshare", "--map-root-user", "--net", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("this system gives its users no namespaces")


@pytest.fixture
def _no_privileges(user):
    if not user:
        pytest.skip("root is exempt")


@pytest.mark.usefixtures("_no_privileges")
def test_programs_are_tested_without_privileges(run):
    status = run("cat", "/proc/self/status").stdout
    assert re.search(r"^Uid:(\t[1-9]\d*){4}$.*^CapPrm:\t0+$", status, re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("rule", ["refuse-copies", "deny-copies", "kill-copies", "refuse-memory-file"])
def test_data_is_correct_where_a_sandbox_forbids_a_way_to_copy(run, transfers, sandbox, rule):
    assert run(*transfers, under=[sandbox, rule]).stderr == ""


def test_data_is_correct_where_only_the_program_is_sandboxed(run, transfers, sandbox):
    assert run(sandbox, "refuse-copies", *transfers).stderr == ""


@pytest.mark.usefixtures("_no_privileges")
def test_a_program_that_closes_its_memory_to_others_is_told_so(run, transfers):
    assert "keep it dumpable" in run(transfers[0], "every_operation_undumpable", status=1).stderr


@pytest.mark.skipif(not YAMA.exists() or YAMA.read_text() != "1\n", reason="it needs Yama's ptrace_scope=1")
@pytest.mark.usefixtures("_no_privileges")
def test_under_yama_a_program_is_open_to_its_run_and_to_nobody_else(run, start, transfers):
    assert run(*transfers).stderr == ""
    process = start("sh", "-ec", "ibv_asyncwatch & read go; head -c0 /proc/$!/mem; echo $!; read end")
    process.stdout.readline()
    print(file=process.stdin, flush=True)
    outsider = ["head", "-c0", f"/proc/{int(process.stdout.readline())}/mem"]
    assert "Permission denied" in subprocess.run(outsider, capture_output=True, text=True).stderr
    assert "Permission denied" in run(*outsider, status=1).stderr
    process.communicate("\n")


@pytest.mark.usefixtures("_namespaces")
def test_it_needs_no_room_in_dev_shm(run, transfers):
    shrink = 'mount -t tmpfs -o size=4k,nr_inodes=1 small /dev/shm && ! touch /dev/shm/x 2>/dev/null && exec "$@"'
    assert run(*transfers, under=["unshare", "--map-root-user", "--mount", "sh", "-c", shrink, "-"]).stderr == ""


def test_gdb_stops_in_a_verb_and_goes_on(run, transfers):
    steps = ["set breakpoint pending on", "tbreak ibv_create_cq", "run", "backtrace", "tbreak add_one", "continue"]
    steps += ["next", "print end.qp->state", "continue"]
    output = run("gdb", "-nx", "-batch", *(f"-ex={step}" for step in steps), "--args", *transfers).stdout
    assert re.search(r"#0 .*ibv_create_cq.*#1 .*equip.*IBV_QPS_RTS.*exited normally", output, re.DOTALL)


def test_valgrind_finds_nothing_in_verbs(run, transfers):
    assert run(*VALGRIND.split(), *transfers, options=SOON).stderr == ""


def test_valgrind_finds_nothing_in_rdma_cm(run):
    assert "==" not in run("sh", "-ec", RPING.format(VALGRIND), options=SOON).stderr


@pytest.mark.usefixtures("_namespaces")
def test_private_networks_let_parallel_runs_use_one_tcp_port(start):
    script = """ibv_rc_pingpong -n 9 >&2 & hca-emu ctl wait listener --tcp 18515 >&2; id -u; id -g; read go
        HCA_EMU_HOST=node1 ibv_rc_pingpong -n 9 127.0.10.1; wait $!"""
    runs = [start("sh", "-ec", script, options=["--private-network"]) for _ in range(2)]
    for process in runs:
        assert [int(process.stdout.readline()) for _ in range(2)] == [os.getuid(), os.getgid()]
    for process in runs:
        assert "9 iters" in process.communicate("\n")[0]
        assert process.returncode == 0


def bind_and_tell_uid(port):
    with socket.create_server(("127.0.0.1", port)):
        return os.getuid()


@pytest.mark.usefixtures("_namespaces")
def test_a_live_fabrics_programs_and_functions_share_its_private_network():
    with contextlib.ExitStack() as stack:
        port = free_port()
        stack.enter_context(socket.create_server(("127.0.0.1", port)))
        live = stack.enter_context(LiveFabric(private_network=True))
        assert live.spawn(bind_and_tell_uid, port).result() == os.getuid()
        pingpong = ["ibv_rc_pingpong", "-p", port, "-n", 9, "-s", 65536, "-c"]
        server = live.start(*pingpong)
        live.wait_listener(port, tcp=True)
        assert "9 iters" in live.run(*pingpong, "127.0.0.1", host="node1")
        server.finish()


def test_a_forbidden_private_network_stops_the_run(run, sandbox):
    result = run("echo", "ran", options=["--private-network"], under=[sandbox, "refuse-namespaces"], status=1)
    assert re.search(r"cannot make a private network.*Fix: leave out --private-network", result.stderr, re.DOTALL)
    assert result.stdout == ""


def test_a_program_with_too_little_address_space_is_told_so(run):
    assert "ulimit -v" in run("prlimit", f"--as={4 << 30}", "ibv_asyncwatch", status=1).stderr
