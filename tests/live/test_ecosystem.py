"""Debian's own verbs programs, unmodified."""

import contextlib
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from live.pair import PAIR

pytestmark = pytest.mark.hca_strict
needs_no_device = pytest.mark.hca_strict(silence="no-device-opened")

HERE = Path(__file__).parent

# What the pyverbs suite may skip, because it needs something that the device or the machine does not have.
OUT_OF_REACH = r"roce|raw_qp|test_flow|rss|tag_matching|dmabuf|huge|import|flush"


@pytest.fixture
def _xrc_files_removed():
    """The XRC programs leave files at fixed paths, which the next user of the machine could not open."""
    yield
    for name in ("xrc_domain", "xrc_domain_client", "xrc_domain_server"):
        with contextlib.suppress(FileNotFoundError, PermissionError):
            Path("/tmp", name).unlink()


def test_ibv_devices_lists_the_device(run):
    assert re.search(r"hca0\s+[0-9a-f]{16}", run("ibv_devices").stdout)


def test_devinfo_shows_an_active_infiniband_port(run):
    text = run("ibv_devinfo", "-v").stdout
    for line in (r"hca_id:\s+hca0", r"state:\s+PORT_ACTIVE", r"link_layer:\s+InfiniBand", r"GID\[  0\]:\s+fe80:"):
        assert re.search(line, text)
    assert not re.search("invalid|unknown", text, re.IGNORECASE)


def test_a_late_sm_leaves_the_port_in_init_at_first(run):
    assert "PORT_INIT" in run("ibv_devinfo", options=["--sm-delay", "600"]).stdout


def test_a_late_sm_activates_the_port_in_the_end(run):
    script = "hca-emu ctl wait port ACTIVE && ibv_devinfo"
    assert "PORT_ACTIVE" in run("sh", "-c", script, options=["--sm-delay", "0.5"]).stdout


def test_asyncwatch_reports_the_port_that_a_late_sm_activates(start):
    script = "(hca-emu ctl wait call open_device; hca-emu ctl sm start) & exec ibv_asyncwatch"
    watcher = start("sh", "-c", script, options=["--sm", "none"])
    assert any("IBV_EVENT_PORT_ACTIVE (9), port 1" in line for line in watcher.stdout)
    watcher.terminate()
    watcher.wait()


@pytest.mark.parametrize(
    "command",
    [
        "ibv_rc_pingpong -c",
        "ibv_rc_pingpong -e",
        "ibv_rc_pingpong -N -t -g 0",
        "ibv_rc_pingpong -O -P",
        "ibv_rc_pingpong -j -c",
        "ibv_uc_pingpong -c",
        "ibv_ud_pingpong -c",
        "ibv_srq_pingpong -c",
        # Its server really does send without waiting for its client to reach RTR.
        pytest.param("ibv_xsrq_pingpong", marks=pytest.mark.hca_strict(silence="send-before-rtr")),
    ],
)
@pytest.mark.usefixtures("_xrc_files_removed")
def test_pingpong(run, command):
    result = run(*PAIR, *command.split(), "-n", "50")
    assert re.search("50 iters in|^success$", result.stdout, re.MULTILINE)
    assert "invalid data" not in result.stdout + result.stderr


TRANSPORTS = {"send": "RC UC UD XRC", "write": "RC UC XRC", "read": "RC XRC", "atomic": "RC XRC"}
PERFTESTS = [f"ib_{verb}_bw -c {transport}" for verb, names in TRANSPORTS.items() for transport in names.split()]
PERFTESTS += [f"ib_{verb}_lat" for verb in TRANSPORTS]


@pytest.mark.parametrize(
    ("profile", "command"),
    # perftest uses inline data and ibv_wr_* only on devices that it knows.
    [*(("generic", command) for command in PERFTESTS), ("mlx5", "ib_send_lat"), ("mlx5", "ib_write_bw")],
)
@pytest.mark.usefixtures("_xrc_files_removed")
def test_perftest(run, profile, command):
    result = run(*PAIR, *command.split(), "-F", "-n", "20", options=["--profile", profile])
    assert re.search(r"^ *\d+\s+20\s+\d", result.stdout, re.MULTILINE)


def test_the_pyverbs_example_moves_data(run):
    result = run(sys.executable, HERE.parents[1] / "examples" / "pyverbs_send.py")
    assert result.stdout == "node1 received b'hello from node0'\n"


@pytest.mark.parametrize("link", ["ib", "roce"])
def test_the_pyverbs_suite_of_rdma_core(run, tmp_path, link):
    options = ["--link", link]
    result = run(sys.executable, "-X", "faulthandler", HERE / "pyverbs_suite.py", tmp_path, options=options)
    assert "Fatal Python error" not in result.stderr  # its rdma_cm tests take a child's crash for success
    outcomes = json.loads(result.stdout.splitlines()[-1])
    assert outcomes["failed"] == {}
    assert {name: why for name, why in outcomes["skipped"].items() if not re.search(OUT_OF_REACH, name)} == {}
    assert len(outcomes["passed"]) >= 135


def public_symbols(library):
    table = subprocess.run(["objdump", "-T", library], capture_output=True, text=True, check=True).stdout
    return set(re.findall(r"\.text\s+\w+\s+(IBVERBS_1\.\d+)\s+(\w+)", table))


@needs_no_device
def test_no_public_symbol_falls_through_to_the_real_library(run):
    shim = run("printenv", "LD_PRELOAD").stdout.strip().split(":")[-1]
    real = subprocess.run(["cc", "-print-file-name=libibverbs.so"], capture_output=True, text=True).stdout.strip()
    assert set() < public_symbols(real) <= public_symbols(shim)


@pytest.mark.parametrize("name", ["libibverbs.so", "libibverbs.so.1"])
@needs_no_device
def test_a_program_that_loads_libibverbs_itself_finds_the_device(run, name):
    script = f"""
from ctypes import *
verbs = CDLL({name!r})
verbs.ibv_get_device_list.restype = POINTER(c_void_p)
verbs.ibv_get_device_name.restype = verbs.ibv_wc_status_str.restype = c_char_p
print(verbs.ibv_get_device_name(c_void_p(verbs.ibv_get_device_list(None)[0])), verbs.ibv_wc_status_str(1))
"""
    assert run(sys.executable, "-c", script).stdout == "b'hca0' b'local length error'\n"


@needs_no_device
def test_the_helpers_answer_as_the_real_library_does(run):
    script = """
from ctypes import *
verbs = CDLL("libibverbs.so.1")
for name, count in {"node_type": 9, "port_state": 7, "event_type": 20, "wc_status": 24}.items():
    function = verbs[f"ibv_{name}_str"]
    function.restype = c_char_p
    print([function(value) for value in range(-1, count)])
for rate in range(-1, 25):
    mult, mbps = verbs.ibv_rate_to_mult(rate), verbs.ibv_rate_to_mbps(rate)
    print(mult, mbps, verbs.mult_to_ibv_rate(mult), verbs.mbps_to_ibv_rate(mbps))
for name in ("ah_attr_from", "qp_attr_from", "path_rec_from", "path_rec_to"):
    copy = create_string_buffer(256)
    verbs[f"ibv_copy_{name}_kern"](copy, bytes(range(256)))
    print(copy.raw.hex())
"""
    real = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert run(sys.executable, "-c", script).stdout == real.stdout


@needs_no_device
def test_dlopen_of_another_library_keeps_the_callers_search_path(run, tmp_path):
    (tmp_path / "main.c").write_text('#include <dlfcn.h>\nint main() { return dlopen("libown.so", RTLD_NOW) ? 7 : 1; }')
    commands = "cc -shared -o libown.so -x c /dev/null && cc main.c -ldl -Wl,--enable-new-dtags,-rpath,'$ORIGIN'"
    subprocess.run(commands, shell=True, cwd=tmp_path, check=True)
    assert run(tmp_path / "a.out", status=7).stderr == ""
