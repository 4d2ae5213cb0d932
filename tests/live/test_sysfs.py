"""The tree as shells and Python see it. programs/files.c has libc's view."""

import sys

PORT = "/sys/class/infiniband/hca0/ports/1"


def test_a_shell_can_walk_the_whole_tree(run):
    script = """set -e
        echo /sys/class/infiniband*; find /dev/infiniband -type c | sort | xargs
        cd /sys/class/infiniband/mlx5_0; pwd -P; ls -lR > /dev/null
        grep -r 'Gb/sec' .; readlink -f /sys/class/infiniband_verbs/uverbs0/device"""
    result = run("bash", "-c", script, options=["--device-name", "mlx5_0", "--set", "lane_speed=FDR"])
    assert result.stderr == ""
    assert result.stdout.splitlines() == [
        "/sys/class/infiniband /sys/class/infiniband_mad /sys/class/infiniband_verbs",
        "/dev/infiniband/issm0 /dev/infiniband/rdma_cm /dev/infiniband/umad0 /dev/infiniband/uverbs0",
        "/sys/devices/virtual/infiniband/mlx5_0",
        "./ports/1/rate:56 Gb/sec (4X FDR)",
        "/sys/devices/virtual/infiniband/mlx5_0/device",
    ]


def test_each_host_has_its_own_tree_and_it_follows_the_fabric(run):
    script = f"""cd {PORT}; cat state lid
        hca-emu ctl sm start; cat state; HCA_EMU_HOST=node1 cat /sys/class/infiniband/hca0/node_desc
        ls /dev/infiniband | wc -l; hca-emu ctl device node0 remove; ls /sys/class/infiniband /dev/infiniband"""
    lines = run("sh", "-c", script, options=["--sm", "none"]).stdout.splitlines()
    assert lines[:3] == ["2: INIT", "0x0", "4: ACTIVE"]
    assert lines[3].startswith("node1")
    assert lines[4:] == ["4", "/dev/infiniband:", "rdma_cm", "", "/sys/class/infiniband:"]


def test_python_finds_what_verbs_report(run):
    script = """
from pathlib import Path
from pyverbs.device import Context
context = Context(name="hca0")
(port,) = Path("/sys/class/infiniband").glob("*/ports/*")
assert int((port / "lid").read_text(), 16) == context.query_port(1).lid
assert (port / "gids/0").read_text().strip() == context.query_gid(1, 0).gid
assert Path("/dev/infiniband/uverbs0").is_char_device()
print(port.resolve())
"""
    assert run(sys.executable, "-c", script).stdout == "/sys/devices/virtual/infiniband/hca0/ports/1\n"


def test_only_the_directory_looked_at_is_built_and_nothing_stays(run, monkeypatch, tmp_path_factory):
    directory = tmp_path_factory.mktemp("t")
    monkeypatch.setenv("TMPDIR", str(directory))
    count = f"find {directory} -type f | wc -l"
    script = f"{count}; HCA_EMU_HOST=node647 cat {PORT}/pkeys/0; {count}"
    assert run("sh", "-c", script, options=["--hosts", "648"]).stdout == "0\n0xffff\n128\n"
    assert list(directory.iterdir()) == []


def test_a_process_that_has_read_a_directory_sees_each_later_change(run):
    script = f"""
import os, subprocess
from pathlib import Path
def look():
    print(*(Path("{PORT}", name).read_text().split()[-1] for name in ("state", "phys_state", "lid", "cap_mask")))
def after(*command):
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    look()
look()
after("hca-emu", "ctl", "sm", "start")
issm = os.open("/dev/infiniband/issm0", os.O_RDWR)
look()
after("hca-emu", "ctl", "link", "node0", "down")
after("ibportstate", "-D", "0", "1", "disable")
os.environ["HCA_EMU_HOST"] = "node1"
look()
subprocess.run(["hca-emu", "ctl", "device", "node1", "remove"], check=True)
print(os.path.exists("{PORT}/state"))
"""
    assert run(sys.executable, "-S", "-c", script, options=["--sm", "none"]).stdout.splitlines() == [
        "INIT LinkUp 0x0 0x0241c868",
        "ACTIVE LinkUp 0x1 0x0241c868",
        "ACTIVE LinkUp 0x1 0x0241c86a",
        "DOWN Polling 0x1 0x0241c86a",
        "DOWN Disabled 0x1 0x0241c86a",
        "ACTIVE LinkUp 0x2 0x0241c868",
        "False",
    ]
