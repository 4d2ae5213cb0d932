"""Debian's programs on librdmacm, libfabric and UCX, and qperf, unmodified: a server on node0 and a client on node1."""

import re

import pytest
from live.pair import free_port

pytestmark = pytest.mark.hca_strict

SERVER = "127.0.10.1"
SERVER_GID = "$(cat /sys/class/infiniband/hca0/ports/1/gids/0)"


@pytest.mark.parametrize(
    ("server", "client", "success", "payload"),
    [
        ("rping -s -S 4000", f"rping -c -a {SERVER} -C 5 -S 4000 -Vv", "rdma-ping-4", 20_000),
        ("rping -s -q -S 4000", f"rping -c -q -a {SERVER} -C 5 -S 4000 -Vv", "rdma-ping-4", 20_000),
        ("ucmatose -S 999", f"ucmatose -S 999 -s {SERVER}", "return status 0", 9990),
        ("ucmatose -m -c 8", f"ucmatose -m -c 8 -t 32 -a 14 -s {SERVER}", "migrating.*return status 0", 8000),
        (f"ucmatose -f gid -P ib -b {SERVER_GID}", f"ucmatose -f gid -P ib -s {SERVER_GID}", "return status 0", 1000),
        ("udaddy -S 999", f"udaddy -S 999 -s {SERVER}", "return status 0", 9990),
        ("rdma_server", f"rdma_client -s {SERVER}", "end 0", 16),
        ("rstream -S 4096 -C 50 -T v", f"rstream -S 4096 -C 50 -T v -s {SERVER}", r"custom\s+4k\s+50", 200_000),
    ],
)
def test_the_examples_of_librdmacm(between, server, client, success, payload):
    output, received = between(server, client)
    assert re.search(success, output, re.DOTALL)
    assert received > payload


def test_mckey(between):
    command = "mckey -m 239.1.1.1 -S 999"
    output, received = between(f"{command} -b {SERVER}", f"{command} -s -b 127.0.10.2", ready="call attach_mcast")
    assert "joined dgid: ff12:4001:ffff::f01:101" in output
    assert received > 9990


@pytest.mark.parametrize("command", ["ib_send_bw", "ib_send_bw -c UD", "ib_write_lat", "ib_read_bw", "ib_atomic_bw"])
def test_perftest_with_rdma_cm(perftest_on_rdma_cm, command):
    output, _ = perftest_on_rdma_cm(command, ["--fault", "pause rdma_listen 0.2 nth=2"])
    assert re.search(r"rdma_cm QPs\s+: ON.*^ *\d+\s+20\s+\d", output, re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(("endpoint", "size"), [("msg", 65536), ("rdm", 65536), ("dgram", 1024)])
def test_fi_pingpong(between, endpoint, size):
    port, command = free_port(), f"fi_pingpong -p verbs -e {endpoint} -S {size} -I 10 -c"
    server, client = f"{command} -B {port}", f"{command} -P {port} {SERVER}"
    output, received = between(server, client, f"listener --tcp {port}")
    assert re.search(r"^\d+k\s+10\s+=10\s", output, re.MULTILINE)
    assert received > 10 * size


@pytest.mark.parametrize(
    ("transports", "test"),
    [
        ("rc_verbs,ud_verbs", "tag_bw"),
        ("rc_verbs,ud_verbs", "ucp_put_lat"),
        # It really does write its end mark into the buffer of puts that are still posted.
        pytest.param("rc_verbs,ud_verbs", "ucp_put_bw", marks=pytest.mark.hca_strict(silence="buffer-changed")),
        ("ud_verbs", "tag_lat"),
    ],
)
def test_ucx_perftest(between, monkeypatch, transports, test):
    monkeypatch.setenv("UCX_TLS", transports)
    port = free_port()
    client = f"ucx_perftest -p {port} -t {test} -s 65536 -n 20 -w 2 {SERVER}"
    output, received = between(f"ucx_perftest -p {port}", client, f"listener --tcp {port}")
    assert re.search(r"^Final:\s+20\s", output, re.MULTILINE)
    assert not re.search("WARN|ERROR", output)
    assert received > 20 * 65536


@pytest.mark.parametrize("tests", ["rc_bw rc_lat", "uc_bw uc_lat", "ud_bw ud_lat", "-cm1 rc_rdma_read_lat"])
def test_qperf(between, tests):
    port = free_port()
    command = f"qperf -lp {port}"
    output, received = between(command, f"{command} {SERVER} -t 1 {tests} quit", f"listener --tcp {port}")
    assert re.findall(r"^(\w+):\n +(?:\w*bw|latency) += +[1-9]", output, re.MULTILINE) == re.findall(r"\w+_\w+", tests)
    assert received > 1000


def test_an_rdma_cm_call_can_be_failed_as_a_verb_can(run):
    result = run("rdma_client", "-s", SERVER, options=["--fail", "rdma_connect:1:ENOMEM"], status=255)
    assert "rdma_connect: Cannot allocate memory" in result.stderr


def test_librdmacm_falls_back_on_its_older_commands_if_its_probe_fails(between):
    failing = ["--fault", "fail rdma_bind_addr ENOMEM nth=1 host=node0"]
    failing += ["--fault", "fail rdma_bind_addr ENOMEM nth=1 host=node1"]
    assert "return status 0" in between("ucmatose", f"ucmatose -s {SERVER}", options=failing)[0]


def test_a_connection_that_nobody_listens_for_is_explained(run):
    assert "nothing listens on that address and port" in run("rdma_client", "-s", SERVER, status=255).stderr
