import json
import re
from pathlib import Path

CLUSTER = str(Path(__file__).parents[1] / "fabric" / "cluster.net")


def test_a_program_sees_its_hosts_devices_from_the_file(run):
    listing = run("sh", "-c", "ibv_devinfo -v -d mlx5_0", options=["--topology", CLUSTER]).stdout
    for line in (r"node_guid:\s+02aa:0000:0000:0b00", r"port_lid:\s+8\n", r"active_width:\s+2X", r"50.0 Gbps"):
        assert re.search(line, listing)


def test_links_and_the_sm_are_controlled_by_name(run):
    script = """set -e
        hca-emu ctl link leaf1 down --to spine0
        hca-emu ctl sm restart --on node19 --reassign-lids
        HCA_EMU_HOST=node18 ibv_devinfo
        hca-emu ctl link leaf1:1 down
        ibv_devinfo
        HCA_EMU_HOST=node18 ibv_devinfo"""
    listing = run("sh", "-c", script, options=["--topology", "fat-tree", "--hosts", "20"]).stdout
    assert re.findall(r"state:\s+PORT_(\w+)", listing) == ["ACTIVE", "ACTIVE", "DOWN"]
    assert re.findall(r"port_lid:\s+(\d+)", listing)[1] == "1"  # The SM is cut off from node0.
    assert int(re.search(r"port_lid:\s+(\d+)", listing)[1]) > 23


def test_there_can_be_more_hosts_than_a_switch_has_ports(run):
    status = json.loads(run("hca-emu", "ctl", "status", "--json", options=["--hosts", "300"]).stdout)
    ports = [host["devices"][0]["ports"][0] for host in status["hosts"]]
    assert ({port["state"] for port in ports}, len({port["lid"] for port in ports})) == ({"ACTIVE"}, 300)


def test_a_bad_file_stops_the_run_before_the_command(run, tmp_path):
    (tmp_path / "bad.net").write_text('Switch 8 "s"\n[1] "gone"[1]\n')
    result = run("echo", "ran", options=["--topology", str(tmp_path / "bad.net")], status=1)
    assert (result.stdout, 'bad.net:2: "gone" is not described' in result.stderr) == ("", True)
