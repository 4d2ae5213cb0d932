"""What virtual time cannot hold."""

import asyncio
import ctypes
import signal
import socket
import subprocess
import sys
import threading
import time

import pytest
from pyverbs.cmid import CMEventChannel
from pyverbs.device import Context
from pyverbs.pd import PD
from pyverbs.pyverbs_error import PyverbsRDMAError
from pyverbs_endpoint import Endpoint, connected_pair

import hca_emu as hca


def needs_live_fabric(why):
    return pytest.raises(hca.NeedsLiveFabric, match=f"(?s){why}.*live_fabric")


@pytest.fixture
def hasty(fabric):
    fabric.patience = 0.2


def test_rdma_cm(fabric):
    with needs_live_fabric("rdma_cm"):
        fabric.add_host().run(CMEventChannel)


def test_asyncio(fabric):
    async def main():
        Endpoint()

    with needs_live_fabric("asyncio"):
        fabric.add_host().run(asyncio.run, main())


@pytest.mark.parametrize("opens", [False, True])
def test_a_python_thread(fabric, opens):
    a, _ = connected_pair(fabric)

    def work():
        with pytest.raises(PyverbsRDMAError):
            Endpoint() if opens else a.wait()

    def start_a_thread():
        thread = threading.Thread(target=work, name="progress")
        thread.start()
        thread.join()

    with needs_live_fabric("thread progress"):
        a.host.run(start_a_thread)


def test_a_c_thread_that_ignores_errors(hosts, library, hasty):
    with needs_live_fabric("from thread"):
        hosts[0].run(library.poll_from_a_thread)


def test_a_spin_on_memory_in_python(fabric):
    a, _ = connected_pair(fabric)
    fabric.patience = 0.2
    a.mr.write(b"\0", 1)

    def spin():
        while a.mr.read(1, 0) == b"\0":
            pass

    with needs_live_fabric("task spin.*spin on memory") as raised:
        a.host.run(spin)
    assert "in spin" in str(raised.value)


def test_a_spin_on_memory_in_c_and_the_fabric_goes_on(fabric, hosts, library, hasty):
    flag = ctypes.c_int(0)
    with needs_live_fabric("spin on memory"):
        hosts[0].run(library.spin_on_memory, ctypes.byref(flag))
    flag.value, fabric.patience = 1, 10
    hosts[0].spawn(library.send_number, 0, 3)
    assert hosts[1].run(library.receive_on_the_stack, 1) == 3


def test_a_socket_wait_for_a_peer(fabric, hasty):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        waiter = fabric.add_host().spawn(ours.recv, 1)
        fabric.add_host().spawn(theirs.send, b"!")
        with needs_live_fabric("socket"):
            waiter.join()


def test_a_wait_for_a_channels_descriptor(hosts, library, hasty):
    with needs_live_fabric("descriptor"):
        hosts[0].run(library.wait_for_the_descriptor, 0, 30_000)


def test_a_long_teardown_is_progress(fabric):
    def tear_down_slowly(context):
        for pd in [PD(context) for _ in range(30)]:
            time.sleep(0.05)
            pd.close()
        return "done"

    fabric.patience = 1
    assert fabric.add_host().run(lambda: tear_down_slowly(Context(name="hca0"))) == "done"


def test_sleeping_between_polls_for_long(fabric):
    a, _ = connected_pair(fabric)
    fabric.patience = 0.2

    def doze():
        while not a.poll():
            time.sleep(0.05)

    with needs_live_fabric("a sleep"):
        a.host.run(doze)


def test_slow_work_between_waits_is_no_stall(fabric):
    def work():
        for _ in range(40):
            time.sleep(0.02)
            fabric.sleep(1)

    fabric.patience = 0.5
    fabric.add_host().run(work)
    assert fabric.now == 40


def test_a_poll_loop_that_can_never_succeed(fabric):
    a, _ = connected_pair(fabric)
    with pytest.raises(hca.Deadlock, match=r"wait waits for a completion .* polls .*live_fabric"):
        a.host.run(a.wait)


def test_a_cancelled_task_that_polls_on_is_parked_for_good(fabric, hosts, library):
    task = hosts[0].spawn(library.poll_and_ignore_errors, 0)
    fabric.sleep(0.001)
    fabric.close()
    assert task.done


@pytest.mark.parametrize("wait", [Endpoint.wait, lambda end: end.channel.get_cq_event(end.cq)])
def test_the_main_flow_cannot_wait_inside_pyverbs(fabric, wait):
    a, _ = connected_pair(fabric)
    with pytest.raises(PyverbsRDMAError):
        wait(a)
    with pytest.raises(RuntimeError, match=r"use host\.spawn"):
        fabric.close()


@pytest.mark.parametrize("stuck", [False, True])
def test_ctrl_c_reaches_the_main_flow(fabric, stuck):
    a, _ = connected_pair(fabric)

    def work():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        while True:
            if not stuck:
                fabric.sleep(1)

    with pytest.raises(KeyboardInterrupt):
        a.host.run(work)


def test_loading_too_late_is_a_clear_error():
    program = "import pyverbs.device, hca_emu; hca_emu.load_shim()"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "too late" in result.stderr
    assert "hca_shim = true" in result.stderr


def test_the_ini_option_comes_before_conftest_and_the_interpreter_ends_cleanly(tmp_path):
    (tmp_path / "pytest.ini").write_text("[pytest]\nhca_shim = true\nhca_check_leaks = false\n")
    (tmp_path / "conftest.py").write_text("import pyverbs.device\n")
    (tmp_path / "test_it.py").write_text(
        "import hca_emu, pyverbs.device\n"
        "def test_it(fabric):\n"
        "    global kept\n"
        "    hosts = fabric.add_host(), hca_emu.Fabric().add_host()\n"
        "    kept = [host.run(lambda: pyverbs.device.Context(name='hca0')) for host in hosts]\n"
    )
    result = subprocess.run([sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, ""), result.stdout
