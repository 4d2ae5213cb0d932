import errno
import random
import subprocess
import sys

import pytest
from management import leftovers, watch

import hca_emu as hca
from hca_emu import mad
from hca_emu.core.mad import Mad, Method

PLAIN, WITH_RMPP = 0x09, 0x30


def echo(host, mgmt_class=PLAIN, **keywords):
    agent = host.mad.register(mgmt_class, [Method.GET], lambda request: agent.reply(request, request.data), **keywords)
    return agent


def get(data=b"ping", mgmt_class=PLAIN):
    return Mad(mgmt_class, Method.GET, 0x10, data)


def test_a_mad_is_256_bytes_in_wire_order(fabric, a, b):
    hold = fabric.faults.hold(mad=True)
    a.mad.register(PLAIN).send(Mad(PLAIN, Method.SET, 0x1234, b"data", modifier=5), b.port.lid)
    [packet] = hold.wait()
    header = bytes.fromhex("01090102 00000000 00000001 00000001 12340000 00000005")
    assert (packet.payload, packet.src_qp, packet.dest_qp) == (header + b"data" + bytes(228), 1, 1)


def test_requests_go_by_class_oui_and_method(a, b):
    agents = {
        key: b.mad.register(key[0], [key[2]], oui=key[1])
        for key in [(PLAIN, 0, Method.GET), (PLAIN, 0, Method.SET), (0x31, 1, Method.GET), (0x31, 2, Method.GET)]
    }
    for number, (mgmt_class, oui, method) in enumerate(agents):
        a.mad.register(mgmt_class, oui=oui).send(Mad(mgmt_class, method, number), b.port.lid)
    assert [agent.receive().attribute for agent in agents.values()] == [0, 1, 2, 3]


def test_a_method_has_one_server_until_that_closes(a):
    with echo(a), pytest.raises(hca.BusyError, match="another agent serves method 0x1"):
        echo(a)
    assert not echo(a).closed


def test_responses_find_their_requests_in_any_order(a, b):
    server, clients = b.mad.register(PLAIN, [Method.GET]), [a.mad.register(PLAIN), a.mad.register(PLAIN)]
    sends = [clients[n % 2].send(get(bytes([n])), b.port.lid, timeout=1) for n in range(4)]
    for request in reversed([server.receive() for _ in sends]):
        server.reply(request, request.data)
    assert [send.wait().data[0] for send in sends] == [0, 1, 2, 3]


def test_a_get_that_nobody_serves_is_refused_by_the_far_kernel(a, b):
    with pytest.raises(mad.MadError, match="UNSUPPORTED_ATTRIBUTE") as caught:
        a.mad.register(PLAIN).request(get(), b.port.lid)
    assert caught.value.status == 0x0C


def test_a_retry_repeats_the_same_mad_until_the_retries_run_out(fabric, a, b):
    server = b.mad.register(PLAIN, [Method.GET])
    with pytest.raises(hca.Timeout, match=r"sent 3 times in 1\.5 s"):
        a.mad.register(PLAIN).request(get(), b.port.lid, timeout=0.5, retries=2)
    assert len({bytes(server.receive(0)) for _ in range(3)}) == 1
    assert (fabric.now, leftovers(a)) == (1.5, [])


@pytest.mark.parametrize("method", ["Get", "GetResp"])
def test_a_lost_request_or_response_costs_one_timeout(fabric, a, b, method):
    echo(b)
    fabric.faults.drop(mad="9", method=method, nth=1)
    assert a.mad.register(PLAIN).request(get(), b.port.lid, timeout=2).data.startswith(b"ping")
    assert fabric.now == pytest.approx(2, abs=1e-3)


@pytest.mark.parametrize("cancel", [False, True])
def test_a_response_after_the_end_is_counted_and_dropped(fabric, a, b, cancel):
    echo(b)
    hold, client, ended = fabric.faults.hold(method="GetResp"), a.mad.register(PLAIN), []
    send = client.send(get(), b.port.lid, timeout=1, on_done=ended.append)
    hold.wait()
    if cancel:
        send.cancel()
    fabric.run()
    hold.release()
    fabric.run()
    assert (send.response, send.error.errno) == (None, errno.ECANCELED if cancel else errno.ETIMEDOUT)
    assert (client.late_responses, ended) == (1, [] if cancel else [send])


def test_a_delayed_response_to_the_first_try_ends_the_second(fabric, a, b):
    echo(b)
    fabric.faults.delay(1.5, method="GetResp")
    client = a.mad.register(PLAIN)
    send = client.send(get(), b.port.lid, timeout=1, retries=5)
    send.wait()
    fabric.run()
    assert (send.tries, client.late_responses) == (2, 1)


def test_more_mads_at_once_than_the_queues_hold_all_arrive(a, b):
    echo(b)
    client = a.mad.register(PLAIN)
    sends = [client.send(get(n.to_bytes(2)), b.port.lid, timeout=1) for n in range(700)]
    assert [int.from_bytes(send.wait().data[:2]) for send in sends] == list(range(700))


@pytest.mark.parametrize("size", [217, 432, 433, 216 * 65, 216 * 66 + 1])
def test_rmpp_carries_a_long_mad_each_way(a, b, size):
    echo(b, WITH_RMPP)
    data = random.Random(size).randbytes(size)
    assert a.mad.register(WITH_RMPP).request(get(data, WITH_RMPP), b.port.lid).data == data


def test_rmpp_waits_for_a_window_and_gives_the_lengths(fabric, a, b):
    server, seen = b.mad.register(WITH_RMPP, [Method.GET]), watch(fabric)
    a.mad.register(WITH_RMPP).send(get(bytes(500), WITH_RMPP), b.port.lid).wait()
    assert [one.class_header[:12].hex(" ", 4) for one in seen] == [
        "0101fb00 00000001 00000200",  # the first: 500 bytes, and 4 of vendor header in each of 3 segments
        "0102f900 00000001 00000041",
        "0101f900 00000002 00000000",
        "0101fd00 00000003 00000048",
        "0102f900 00000003 00000041",
    ]
    assert len(server.receive().data) == 500


@pytest.mark.parametrize("lost", range(1, 8))
def test_rmpp_survives_the_loss_of_any_segment_or_acknowledgement(fabric, a, b, lost):
    server, data = b.mad.register(WITH_RMPP, [Method.GET]), random.Random(0).randbytes(1000)
    fabric.faults.drop(mad=True, nth=lost)
    a.mad.register(WITH_RMPP).send(get(data, WITH_RMPP), b.port.lid).wait()
    assert server.receive().data == data
    with pytest.raises(hca.Timeout):
        server.receive(60)


def test_rmpp_gives_up_on_a_receiver_that_goes_silent(fabric, a, b):
    echo(b, WITH_RMPP)
    fabric.faults.drop(mad=True, src=b, after=1)
    with pytest.raises(hca.Timeout, match="segment 2 of 5 was never acknowledged"):
        a.mad.register(WITH_RMPP).send(get(bytes(1000), WITH_RMPP), b.port.lid).wait()
    assert leftovers(a) == []


def test_a_declared_record_is_read_and_matched_by_name(fabric, a, b):
    class Reading(mad.Record, mgmt_class=0x0A, attribute=0x20):
        sensor = mad.Bits(4)
        value = mad.Bits(12)

    agent = b.mad.register(
        0x0A, [Method.GET], lambda request: agent.reply(request, request.record.replace(value=0xABC))
    )
    fabric.faults.drop(mad=Reading, nth=1)
    assert bytes(a.mad.get(Reading(sensor=3), b.port.lid)) == b"\x3a\xbc"


def test_smps_reach_the_firmware_by_lid_and_by_path_even_with_no_sm():
    with hca.Fabric(sm=False) as fabric:
        a, b = fabric.add_host(), fabric.add_host()
        assert a.mad.get(mad.NodeInfo).port_guid == a.port.guid
        assert a.mad.get(mad.NodeInfo, path=[1, 2]).port_guid == b.port.guid
        fabric.sm.start()
        fabric.run()
        assert a.mad.get(mad.PortInfo, b.port.lid).lid == b.port.lid
        assert a.mad.get(mad.PortCounters(port_select=1), b.port.lid).rcv_packets > 0


def test_an_smp_can_be_dropped_by_name(fabric, a, b):
    fabric.faults.drop(mad="sm.PortInfo")
    assert a.mad.get(mad.NodeInfo, b.port.lid).port_guid == b.port.guid
    with pytest.raises(hca.Timeout):
        a.mad.get(mad.PortInfo, path=[1])


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda agent: agent.send(get(bytes(233)), 2), "233 bytes of data.*holds 232"),
        (lambda agent: agent.send(Mad(PLAIN, 1, 1 << 16), 2), "out of range"),
        (lambda agent: agent.send(get(), 1 << 16), "dlid is 65536"),
        (lambda agent: agent.send(get(), 2, retries=-1), "retries is -1"),
        (lambda agent: agent.request(Mad(PLAIN, Method.SEND, 1), 2), "has no response"),
        (lambda agent: agent.reply(get()), "did not arrive"),
        (lambda agent: mad.PortInfo(lid=1 << 16), "lid is 65536"),
        (lambda agent: Mad.unpack(b"short"), "5 bytes"),
    ],
)
def test_a_bad_mad_is_refused_with_its_cause(a, call, words):
    with pytest.raises(hca.Refusal, match=words):
        call(a.mad.register(PLAIN))
    assert leftovers(a) == []


def test_rubbish_on_qp1_breaks_nothing(fabric, a, b):
    rubbish, sender = random.Random(1), a.mad.port()
    b.rdma_cm.listen(7)
    sender.open_for(PLAIN)
    for _ in range(1500):
        mgmt_class, method = rubbish.choice([(3, 1), (3, 2), (3, 0x12), (3, 0x15), (7, 3), (0x30, 1)])
        attribute = rubbish.choice([1, 0x35, 0x38, *range(0x10, 0x19)])
        body = bytes(rubbish.choice([0, 0, 0, rubbish.randrange(256)]) for _ in range(232))
        raw = bytes(Mad(mgmt_class, method, attribute))[:24] + body
        lid = a.port.query().sm_lid if mgmt_class == 3 else b.port.lid
        sender.post(Mad.unpack(raw), mad.MadAddress(hca.AddressVector(lid)))
    fabric.run()
    assert (a.sa.path(b.port.gid).dlid, b.cm.connections) == (b.port.lid, {})


def test_opening_is_undone_whichever_step_fails(fabric):
    host = fabric.add_host(profile="mthca")
    for call, count in {"create_cq": 2, "alloc_pd": 2, "create_qp": 4, "modify_qp": 12, "post_recv": 2}.items():
        for nth in range(1, count + 1):
            with fabric.faults.fail(call, nth=nth), pytest.raises(hca.Refusal, match=call):
                host.mad.open()
            assert (host.device.contexts, host.device.mappings, host.device.special_qps) == ([], {}, set())
    with pytest.raises(hca.Refusal, match="nothing retries") as caught:
        host.sa.path(host.port.gid)
    assert caught.value.errno == errno.ENODEV
    host.mad.open()
    assert host.sa.path(host.port.gid).dlid == host.port.lid


@pytest.mark.parametrize(("end", "code"), [("close", errno.ENODEV), ("fail", errno.EIO), ("remove", errno.EIO)])
def test_losing_the_port_ends_its_sends_and_frees_its_objects(fabric, a, b, end, code):
    b.mad.register(PLAIN, [Method.GET])
    device, agent = a.device, a.mad.register(PLAIN)
    send = agent.send(get(), b.port.lid, timeout=1)
    getattr(a.mad if end == "close" else device, end)()
    fabric.run()
    assert (send.error.errno, agent.closed, device.contexts, device.mappings) == (code, True, [], {})


def test_faults_for_a_programs_verbs_spare_the_kernels_own(fabric, a, b):
    for call in ("create_qp", "create_ah", "post_send"):
        fabric.faults.fail(call, optional=True)
    a.sa.path(b.port.gid)
    fabric.faults.event("qp_fatal", a, optional=True)
    assert a.sa.path(b.port.gid).dlid == b.port.lid


def test_a_fabric_that_sends_no_mad_never_imports_the_layer():
    program = "import sys, hca_emu; hca_emu.Fabric().add_host().open(); sys.exit('hca_emu.subnet.mad' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
