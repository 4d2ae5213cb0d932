"""A run keeps to itself: from other runs, other users and the network, and from the disk and the CPU when it can."""

import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from live.ordinary_user import NOBODY, STARTED_AS_ROOT, acting_as

from hca_emu.testing.live import LiveFabric

RPING_CLIENT = ("rping", "-c", "-a", "127.0.10.1", "-C", 1, "-v")


def test_two_runs_share_no_listener_and_no_link():
    with LiveFabric() as first, LiveFabric() as second:
        first.start("rping", "-s", "-C", 1)
        first.wait_listener()
        assert second.start(*RPING_CLIENT, host="node1").wait() != 0
        assert "nothing listens" in second.explanations
        second.link("node0", up=False)
        assert "ping data" in first.run(*RPING_CLIENT, host="node1")


@pytest.mark.skipif(not STARTED_AS_ROOT, reason="only root can be two users")
def test_another_user_gets_nothing_from_a_runs_environment(live_fabric, user):
    if not user:
        pytest.skip("other users cannot reach the checkout")
    environment = live_fabric.environment()
    directory = Path(environment["HCA_EMU_SOCKET"]).parent
    with acting_as(NOBODY - 1):
        for command in (["ibv_devinfo"], ["hca-emu", "ctl", "link", "node0", "down"], ["ls", directory]):
            result = subprocess.run(command, env=environment, capture_output=True, text=True)
            assert (result.returncode != 0, "Permission denied" in result.stderr) == (True, True), result
    assert "PORT_ACTIVE" in live_fabric.run("ibv_devinfo")


def test_rdma_cm_listens_on_no_network(start):
    process = start("sh", "-c", "rping -s & hca-emu ctl wait listener >&2; echo $!; read end")
    pids = process.pid, int(process.stdout.readline())
    held = {os.readlink(fd) for pid in pids for fd in Path(f"/proc/{pid}/fd").iterdir()}
    inodes = {match[1] for name in held if (match := re.fullmatch(r"socket:\[(\d+)\]", name))}
    local = {row[6]: row[7:] for row in map(str.split, Path("/proc/net/unix").read_text().splitlines())}
    assert set() < inodes <= local.keys()
    (path,) = {path for inode in inodes for path in local[inode]}  # An abstract name would be open to all.
    assert Path(path).parent.stat().st_mode & 0o777 == 0o700
    process.communicate("\n")


def test_the_next_run_removes_a_killed_runs_directory_and_nothing_else(start, run, monkeypatch, tmp_path):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    script = 'cat /sys/class/infiniband/hca0/node_desc >&2; echo "${HCA_EMU_SOCKET%/*}"; read end; ibv_devices'
    killed, living = (start("sh", "-c", script) for _ in range(2))
    abandoned, in_use = (Path(process.stdout.readline().strip()) for process in (killed, living))
    os.kill(killed.pid, signal.SIGKILL)
    killed.wait()
    notes = tmp_path / "hca-emu-notes"
    (notes / "keep").mkdir(parents=True)
    lookalike = abandoned.with_name(abandoned.name[:-12] + "0" * 12)
    lookalike.symlink_to(notes)
    assert abandoned.exists()

    run("true")
    assert set(tmp_path.iterdir()) == {in_use, notes, lookalike}
    assert (notes / "keep").exists()
    assert "hca0" in living.communicate("\n")[0]


def activity(pids):
    """Changes whenever any of their threads runs."""
    return [task.read_text() for pid in pids for task in sorted(Path(f"/proc/{pid}/task").glob("*/schedstat"))]


def test_a_run_that_has_carried_traffic_goes_back_to_using_no_cpu(start):
    script = """
import os, sys
from pyverbs.cmid import CMID, AddrInfo
from pyverbs.qp import QPCap, QPInitAttr
from pyverbs.cm_enums import RAI_PASSIVE, RDMA_PS_TCP
shape = QPInitAttr(cap=QPCap(max_recv_wr=1))
if sys.argv[1] == "server":
    listener = CMID(AddrInfo(src="127.0.10.1", src_service="7", port_space=RDMA_PS_TCP, flags=RAI_PASSIVE), shape)
    listener.listen()
    end = listener.get_request()
    end.post_recv(buffer := end.reg_msgs(8))
    end.accept()
    end.get_recv_comp()
else:
    end = CMID(AddrInfo(dst="127.0.10.1", dst_service="7", port_space=RDMA_PS_TCP), shape)
    end.connect()
    end.post_send(buffer := end.reg_msgs(8))
    end.get_send_comp()
os.write(1, b"%d\\n" % os.getpid())
end.get_recv_comp()
"""
    both = '"$0" -c "$1" server & hca-emu ctl wait listener >&2; HCA_EMU_HOST=node1 "$0" -c "$1" client & read end'
    process = start("sh", "-ec", both, sys.executable, script)
    pids = [process.pid, *(int(process.stdout.readline()) for _ in range(2))]
    for _ in range(10):
        before = activity(pids)
        time.sleep(1.1)
        if activity(pids) == before:
            break
    else:
        pytest.fail("its threads keep waking up")
    assert len(before) >= len(pids)
    process.communicate("\n")
