"""Debian's infiniband-diags under the built-in SM. By default, LIDs 1 and 2 are hosts and 3 the switch."""

import re
from pathlib import Path

import pytest

import hca_emu as hca

pytestmark = pytest.mark.hca_strict

CLUSTER = Path(__file__).parents[1] / "fabric" / "cluster.net"
FAT_TREE = ["--topology", "fat-tree", "--hosts", "40"]


@pytest.fixture
def shell(run):
    return lambda script, *options: run("sh", "-ec", script, options=options).stdout


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("ibstat", r"CA 'hca0'.*State: Active.*Rate: 100.*Base lid: 1.*SM lid: 3"),
        ("ibstatus", r"base lid:\s+0x1.*4: ACTIVE.*100 Gb/sec \(4X EDR\)"),
        ("ibhosts", r'"node1 hca0".*"node0 hca0"'),
        ("iblinkinfo", r'3 +2\[ +\] ==\( 4X +25.78125 Gbps Active/ +LinkUp\)==> +2 +1\[ +\] "node1 hca0"'),
        ("smpquery nodedesc 2; smpquery -D portinfo 0,1 2", r"node1 hca0.*LinkState:\.+Active"),
        ("sminfo; sminfo -D 0,1", r"sm lid 3 .*SMINFO_MASTER.*SMINFO_MASTER"),
        ("ibroute 3", r"0x0002 002 : .*'node1 hca0'.*3 valid lids"),
        ("ibaddr; ibaddr -G 0x02e3ca0000000301", r"201 LID start 0x1 .*301 LID start 0x2 "),
        ("saquery --src-to-dst 1:2; saquery -s", r"dlid\.+2\s+slid\.+1.*IsSM ports.*EndPortLid\.+3"),
    ],
    ids=lambda text: text.split()[0] if text[0] in "is" else "",
)
def test_a_tool_describes_the_fabric(run, command, expected):
    result = run("sh", "-ec", command)
    assert re.search(expected, result.stdout, re.DOTALL)
    assert result.stderr == ""


def test_saquery_gets_a_table_of_many_segments(shell):
    names = re.findall(r"NodeDescription\.+(.*)", shell("saquery", "--hosts", "200"))
    assert sorted(names) == sorted(["switch0", *(f"node{number} hca0" for number in range(200))])


def test_ibtracert_follows_the_tables(shell):
    names = re.findall(r'"(\w+)', shell("ibtracert 1 40", *FAT_TREE))
    assert re.fullmatch(r"node0 leaf0 spine\d leaf2 node39 node39", " ".join(names))


def test_ibping_is_answered_and_perfquery_counts_and_clears_it(shell):
    script = """HCA_EMU_HOST=node1 ibping -S &
        until ibping -f -c 1 -t 50 2 2>&1 | grep -q ' 1 received'; do :; done
        ibping -f -c 1 -t 60000 2 >&2  # which comes back after the answers to any repeats
        perfquery -R 3 2; ibping -f -c 20 -t 60000 2; perfquery -x 3 2"""
    output = shell(script)
    assert "20 packets transmitted, 20 received" in output
    assert re.findall(r"Port(?:Xmit|Rcv)Pkts:\.+(\d+)", output) == ["20", "20"]


def test_ibportstate_disables_a_port_and_narrows_a_link(shell):
    script = """ibportstate 3 2 disable >&2; HCA_EMU_HOST=node1 ibstat
        ibportstate 3 2 width 1 >&2; ibportstate 3 2 enable >&2; hca-emu ctl wait port >&2; HCA_EMU_HOST=node1 ibstat"""
    assert re.findall(r"State: (\w+).*?Rate: (\d+)", shell(script), re.DOTALL) == [("Down", "100"), ("Active", "25")]


def test_a_failed_query_is_explained(run):
    stderr = run("smpquery", "-t", "10", "nodeinfo", "99", status=255).stderr
    assert "SMP Get(NodeInfo) from port 1 of node0 to LID 99 went unanswered" in stderr


def described(topology):
    def end(port):
        address = port.node.ports[0] if port.node.is_switch else port
        return port.node.guid, port.node.description, port.number, address.guid, address.lid, address.query().lmc

    with hca.Fabric() as fabric:
        fabric.add_topology(topology)
        return {(frozenset(map(end, link.ends)), link.width, link.speed) for link in fabric.links}


def test_ibnetdiscovers_output_loads_back_as_the_same_fat_tree(shell, tmp_path):
    (tmp_path / "found.net").write_text(shell("ibnetdiscover", *FAT_TREE))
    assert described(tmp_path / "found.net") == described(hca.Topology.fat_tree(40))


def test_ibnetdiscovers_output_loads_back_as_the_same_mixed_cluster(shell, tmp_path):
    (tmp_path / "given.net").write_text(CLUSTER.read_text().replace("FDR10", "FDR"))
    (tmp_path / "found.net").write_text(shell("ibnetdiscover", "--topology", tmp_path / "given.net"))
    assert described(tmp_path / "found.net") == described(tmp_path / "given.net")


def test_discovery_survives_a_lossy_fabric(shell):
    assert shell("ibnetdiscover -t 50", *FAT_TREE, "--loss", "0.003").count("\nCa\t") == 40


def test_a_capture_and_a_trace_hold_what_the_firmware_answered(shell, tmp_path):
    trace, pcap = tmp_path / "mads.jsonl", tmp_path / "mads.pcap"
    shell("smpquery nodedesc 2; perfquery 2 1", "--trace", trace, "--pcap", pcap)
    assert b"node1 hca0" in pcap.read_bytes()
    events = "\n".join(map(str, hca.read_trace(trace)))
    for name in ("Get(NodeDescription)", "GetResp(NodeDescription)", "GetResp(PortCounters)"):
        assert name in events
