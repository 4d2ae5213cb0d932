import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from pyverbs.device import Context

from hca_emu import PortState
from hca_emu.faults import UnfiredFault
from hca_emu.testing.live import LiveFabric
from hca_emu.testing.programs import ProgramError


def port_state(name="hca0"):
    return PortState(Context(name=name).query_port(1).state)


@pytest.mark.live_fabric(hosts=3, device_name="mlx5_0")
def test_a_function_runs_on_its_host_and_sees_the_held_sm(live_fabric):
    with live_fabric.hold_sm("node2"):
        held, other = (live_fabric.spawn(port_state, "mlx5_0", host=host) for host in ("node2", "node1"))
        assert (held.result(), other.result()) == (PortState.INIT, PortState.ACTIVE)
    live_fabric.wait_port("ACTIVE", timeout=0)


def test_a_held_path_query_keeps_a_client_from_connecting(live_fabric):
    server = live_fabric.start("rping", "-s", "-p", 7000, "-C", 1)
    assert live_fabric.wait_listener() == 7000
    with live_fabric.hold_mad("sa.PathRecord", method="GetResp") as answer:
        client = live_fabric.start("rping", "-c", "-a", "127.0.10.1", "-p", 7000, "-C", 1, "-v", host="node1")
        answer.wait()
        with pytest.raises(TimeoutError, match="rdma_connect has been called 0 time"):
            live_fabric.wait_call("rdma_connect", timeout=0)
    assert "ping data" in client.finish()
    server.wait()


def test_status_tells_why_a_qp_died(live_fabric):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    pingpong = ["ibv_rc_pingpong", "-p", port, "-n", 10**9, "-e"]
    live_fabric.start(*pingpong)
    live_fabric.wait_listener(port, tcp=True)
    live_fabric.fault("pause completion 1000 host=node1 nth=1")
    live_fabric.fault("fail_send LOC_PROT_ERR src=node1 nth=1")
    live_fabric.start(*pingpong, "127.0.0.1", host="node1")
    (number,) = live_fabric.wait_qp("ERR", host="node1")
    status = live_fabric.run("hca-emu", "ctl", "status")
    assert f"RC QP {number:#x}: ERR, to QP" in status
    assert "error: the fault `fail_send LOC_PROT_ERR src=node1 nth=1`" in status


def test_a_program_that_fails_ends_a_wait_with_its_output(live_fabric):
    live_fabric.spawn(port_state, "no such device")
    with pytest.raises(ProgramError, match=r"(?s)port_state\(\) on node0 ended with status 1.*no such device"):
        live_fabric.wait_listener(timeout=1000)


def test_the_plain_class_ends_its_programs_and_insists_on_its_faults():
    with pytest.raises(UnfiredFault, match="drop mad=cm"), LiveFabric(fault=["drop mad=cm"]) as live:
        pid = live.start("sleep", 1000).process.pid
    assert not os.path.exists(f"/proc/{pid}")


def test_a_bad_option_is_named():
    with pytest.raises(ValueError, match=r"No such option.*--hots"):
        LiveFabric(hots=3)


def test_the_asyncio_example_and_the_manuals_pass(tmp_path):
    root = Path(__file__).parents[2]
    page = (root / "docs" / "testing.md").read_text().partition("## Testing real processes")[2]
    (tmp_path / "test_page.py").write_text(page.split("```python")[1].split("```")[0])
    files = [root / "examples" / "async_transfer.py", tmp_path / "test_page.py"]
    subprocess.run([sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *files], check=True)
