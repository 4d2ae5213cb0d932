"""Debian's programs with --link roce."""

import re

import pytest
from live.pair import PAIR, free_port

pytestmark = pytest.mark.hca_strict

ROCE = ["--link", "roce"]
PORT = "/sys/class/infiniband/hca0/ports/1"
SERVER = "127.0.10.1"


def test_devinfo_shows_an_ethernet_port(run):
    text = run("ibv_devinfo", "-v", options=[*ROCE, "--mtu", "9000"]).stdout
    for line in (r"link_layer:\s+Ethernet", r"port_lid:\s+0\n", r"active_mtu:\s+4096", "PORT_ACTIVE"):
        assert re.search(line, text)
    assert re.findall(r"GID\[ +(\d)\]:\s+(....).*, (RoCE v.)", text) == [
        ("0", "fe80", "RoCE v1"),
        ("1", "fe80", "RoCE v2"),
        ("2", "0000", "RoCE v1"),
        ("3", "::ff", "RoCE v2"),
    ]


def test_sysfs_follows_ctl(run):
    script = f"""set -e; cd {PORT}
        cat link_layer lid gids/3 gid_attrs/types/2 gid_attrs/types/3 gid_attrs/ndevs/3
        hca-emu ctl address node0 add 10.0.0.5; cat gids/5
        hca-emu ctl link node0 down; ls gid_attrs/types
        hca-emu ctl link node0 up; hca-emu ctl mtu node0 4200; cat gids/5; ls /dev/infiniband; hca-emu ctl status"""
    lines = run("sh", "-c", script, options=ROCE).stdout.splitlines()
    first, added = (f"0000:0000:0000:0000:0000:ffff:{tail}" for tail in ("7f00:0a01", "0a00:0005"))
    assert lines[:10] == ["Ethernet", "0x0", first, "IB/RoCE v1", "RoCE v2", "lo", added, "0", "1", added]
    assert "issm0" not in lines
    assert {"    port 1: ACTIVE, Ethernet, MTU 4200", "      GID 5: ::ffff:10.0.0.5, RoCE v2"} < set(lines)


@pytest.mark.parametrize("command", ["rc -g 1 -c", "rc -g 3 -e", "uc -g 0", "ud -g 3 -c -s 1024", "srq -g 1"])
def test_pingpong(run, command):
    kind, *flags = command.split()
    result = run(*PAIR, f"ibv_{kind}_pingpong", *flags, "-n", "50", options=ROCE)
    assert "50 iters in" in result.stdout
    assert "invalid data" not in result.stdout + result.stderr


@pytest.mark.parametrize(
    "command", ["ib_send_bw", "ib_send_lat -c UD", "ib_write_bw -x 1", "ib_read_bw", "ib_atomic_lat"]
)
def test_perftest(run, command):
    output = run(*PAIR, *command.split(), "-F", "-n", "20", options=ROCE).stdout
    assert re.search(r"Link type\s+: Ethernet.*^ *\d+\s+20\s+\d", output, re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    ("server", "client", "success", "payload"),
    [
        ("rping -s -S 4000", f"rping -c -a {SERVER} -C 5 -S 4000 -Vv", "rdma-ping-4", 20_000),
        ("udaddy -S 999", f"udaddy -S 999 -s {SERVER}", "return status 0", 9990),
    ],
)
def test_programs_on_rdma_cm(between, server, client, success, payload):
    output, received = between(server, client, options=ROCE)
    assert re.search(success, output)
    assert received > payload


def test_perftest_with_rdma_cm(perftest_on_rdma_cm):
    output, received = perftest_on_rdma_cm("ib_write_bw", ROCE)
    assert re.search(r"rdma_cm QPs\s+: ON", output)
    assert received > 20 * 65536


def test_mckey(between):
    command = "mckey -m 239.1.1.1 -S 999"
    server, client = f"{command} -b {SERVER}", f"{command} -s -b 127.0.10.2"
    output, received = between(server, client, ready="call attach_mcast", options=ROCE)
    assert "joined dgid: ::ffff:239.1.1.1" in output
    assert received > 9990


@pytest.mark.parametrize(
    ("server", "client"),
    [
        ("fi_pingpong -p verbs -e msg -S 65536 -I 20 -B", "fi_pingpong -p verbs -e msg -S 65536 -I 20 -P"),
        ("ucx_perftest -p", "ucx_perftest -t tag_bw -s 65536 -n 20 -w 2 -p"),
    ],
)
def test_libfabric_and_ucx(between, monkeypatch, server, client):
    monkeypatch.setenv("UCX_TLS", "rc_verbs,ud_verbs")
    port = free_port()
    _, received = between(f"{server} {port}", f"{client} {port} {SERVER}", f"listener --tcp {port}", options=ROCE)
    assert received > 20 * 65536


def test_a_program_written_for_lids_is_told_what_it_lacks(run):
    result = run(*PAIR, "ibv_rc_pingpong", options=ROCE, status=1)
    assert re.search(r"the link layer is Ethernet.*3 \(::ffff:127.0.10.1, RoCE v2\)", result.stderr, re.DOTALL)


@pytest.mark.parametrize(
    ("options", "command", "words"),
    [
        ([*ROCE, "--sm-delay", "1"], "true", "RoCE has none"),
        ([*ROCE, "--sm", "none"], "true", "RoCE has none"),
        (["--mtu", "9000"], "true", "add --link roce"),
        (ROCE, "hca-emu ctl sm restart", "RoCE has no subnet manager"),
        (ROCE, "perfquery", "sysfs has the ports' counters"),
        ([], "hca-emu ctl address node0 add 10.0.0.1", "no Ethernet interface"),
    ],
)
def test_what_makes_no_sense_is_refused(start, options, command, words):
    process = start(*command.split(), options=options)
    assert words in process.communicate()[1]
    assert process.returncode
