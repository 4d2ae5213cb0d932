"""Debian's OpenSM as the subnet manager. It never sweeps unprompted here, so whatever it mends, a trap told it of."""

import re

import pytest
from live.pair import free_port

pytestmark = pytest.mark.hca_strict

FUNCTIONS = """
    start_opensm() { opensm -f "$PWD/log" --sweep 0 -d2 "$@" >&2 & opensm=$!; }
    await_log() { until [ "$(grep -sc "$1" log)" -ge "${2:-1}" ] 2>/dev/null; do kill -0 $opensm; sleep 0.02; done; }
    on() { host=$1; shift; env HCA_EMU_HOST=$host "$@"; }
    lid_of() { echo $(($(on $1 cat /sys/class/infiniband/hca0/ports/1/lid))); }
"""


@pytest.fixture
def shell(run, tmp_path, monkeypatch):
    monkeypatch.setenv("OSM_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("OSM_TMP_DIR", str(tmp_path))

    def shell(script, hosts, sm="none"):
        options = ["--sm", sm, "--topology", "fat-tree", "--hosts", str(hosts), "--timeout", "100"]
        output = run("sh", "-ec", FUNCTIONS + script, options=options, cwd=tmp_path).stdout
        assert "ERR" not in (tmp_path / "log").read_text()
        return output

    return shell


def test_traffic_crosses_a_large_fat_tree_and_again_after_its_link_is_cut(shell):
    ports = [free_port() for _ in range(3)]
    script = f"""
        ping_pong() {{
            HCA_EMU_HOST=node647 ibv_rc_pingpong -c -n 100 -p $1 >&2 & server=$!
            hca-emu ctl wait listener --tcp $1 >&2
            if ibv_rc_pingpong -c -n 100 -p $1 127.0.0.1 >&2; then wait $server; echo crossed; else echo failed; fi
        }}
        uplink() {{ ibtracert $(lid_of node0) $(lid_of node647) | sed -n '3s/^.\\([0-9]*\\).*/\\1/p'; }}
        sent_by() {{ perfquery -x $leaf $1 | sed -n 's/PortXmitData:\\.*//p'; }}

        start_opensm; await_log 'SUBNET UP'; hca-emu ctl wait port >&2
        leaf=$(smpquery -D portinfo 0,1 0 | sed -n 's/^Lid:\\.*//p')
        first=$(uplink); ping_pong {ports[0]}; echo $first $(sent_by $first)
        hca-emu ctl fault hold mad=sm.Notice >&2; hca-emu ctl link leaf0:$first down; ping_pong {ports[1]}
        hca-emu ctl fault release 1 >&2; await_log 'SUBNET UP' 2
        second=$(uplink); ping_pong {ports[2]}; echo $second $(sent_by $second)
        grep -c 'Link state change' log"""
    before, first, meanwhile, after, second, traps = map(str.split, shell(script, 648).splitlines())
    assert (before, meanwhile, after) == (["crossed"], ["failed"], ["crossed"])
    assert first[0] != second[0]
    assert min(int(first[1]), int(second[1])) * 4 > 100 * 4096
    assert int(traps[0])


def test_its_sa_serves_rdma_cm_and_multicast(shell):
    script = """start_opensm; await_log 'SUBNET UP'
        HCA_EMU_HOST=node1 rping -s >&2 & server=$!
        hca-emu ctl wait listener >&2; on node19 rping -c -a 127.0.10.2 -C 3 -Vv; wait $server

        HCA_EMU_HOST=node1 mckey -m 239.1.1.1 -b 127.0.10.2 & member=$!
        hca-emu ctl wait call attach_mcast >&2; on node19 mckey -m 239.1.1.1 -b 127.0.10.20 -s >&2; wait $member
        await_log 'New mcast group created.*ff12:4001:ffff::f01:101'
        on node5 saquery SMIR; on node5 sminfo; on node5 saquery"""
    output = shell(script, 20)
    assert re.search(r"rdma-ping-2.*data transfers complete.*SMState\.+3.*SMINFO_MASTER", output, re.DOTALL)
    assert output.count("NodeRecord dump") == 23


def test_it_applies_its_own_settings_and_brings_back_a_port(shell, tmp_path):
    (tmp_path / "partitions").write_text("Default=0x7fff : ALL=full ;\nBlue=0x0005 : ALL_CAS=full ;\n")
    script = """start_opensm --lmc 2 -P partitions -R ftree,updn; await_log 'SUBNET UP'
        hca-emu ctl link node19 down; await_log 'GID out of service'
        hca-emu ctl link node19 up; hca-emu ctl wait port >&2
        on node19 sh -c 'cd /sys/class/infiniband/hca0/ports/1; cat lid_mask_count pkeys/0 pkeys/1'"""
    assert shell(script, 20).split() == ["2", "0xffff", "0x8005"]


def test_it_stands_by_while_the_built_in_sm_runs(shell):
    script = "start_opensm; await_log 'Entering STANDBY'; sminfo; sminfo $(lid_of node0)"
    assert re.findall(r"SMINFO_(\w+)", shell(script, 2, sm="builtin")) == ["MASTER", "STANDBY"]
