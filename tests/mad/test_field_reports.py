"""Situations from public bug reports about connections and multicast."""

import errno
from collections import Counter

import pytest
from management import PORT, established, leftovers, listener, routed

import hca_emu as hca
from hca_emu import sa
from hca_emu.core.rdmacm import CMEventType as Event
from hca_emu.core.rdmacm import PortSpace

GROUP = "239.1.1.1"


def datagram_id(host):
    cm_id = host.rdma_cm.create_id(host.rdma_cm.create_event_channel(), PortSpace.UDP)
    cm_id.bind(host.address)
    cm_id.create_qp()
    return cm_id


def joined(host, group=GROUP, outcome=Event.MULTICAST_JOIN):
    cm_id = datagram_id(host)
    cm_id.join_multicast(group)
    cm_id.expect(outcome)
    return cm_id


def hears(receiver, sender):
    receiver.qp.post_recv(receiver.qp.pd.reg_mr(64, hca.Access.LOCAL_WRITE))
    group = sender.event
    sender.qp.post_send(b"all", to=sender.qp.pd.create_ah(group.av).remote(group.qp_num, group.qkey))
    sender.host.fabric.run()
    return bool(receiver.qp.recv_cq.poll())


def test_connecting_before_the_listener_exists_is_rejected_with_8(a, b):
    client = routed(a, b)
    client.connect()
    event = client.expect(Event.REJECTED)
    assert (event.status, "INVALID_SERVICE_ID" in event.explain()) == (8, True)


def test_a_deliberate_refusal_is_28_with_padded_private_data(a, b):
    listening, client = listener(b), routed(a, b)
    client.connect()
    listening.get_request().reject(b"no")
    event = client.expect(Event.REJECTED)
    assert (event.status, event.private_data) == (28, b"no".ljust(148, b"\0"))
    assert "CONSUMER_DEFINED" in event.explain()


def test_a_silent_sa_fails_routes_and_spares_established_connections(fabric, a, b):
    client, server = established(a, b)
    late = a.rdma_cm.create_id(client.channel)
    late.resolve_addr(b.address, PORT)
    late.expect(Event.ADDR_RESOLVED)
    fabric.sa.silent = True
    late.resolve_route()
    event = late.expect(Event.ROUTE_ERROR)
    assert event.status == -110
    assert "SA Get(PathRecord) from port 1 of a" in event.explain()
    server.qp.post_recv()
    client.qp.post_send()
    assert client.qp.send_cq.wait()[0].ok


@pytest.mark.parametrize(("count", "failures"), [(50, 0), (150, 50)])
def test_routes_time_out_together_once_the_crowd_outgrows_the_sa(fabric, a, b, count, failures):
    fabric.sa.slow(each=0.0199)
    channel, outcomes = a.rdma_cm.create_event_channel(), Counter()
    for _ in range(count):
        a.rdma_cm.create_id(channel).resolve_addr(b.address, PORT)
    for _ in range(2 * count):
        event = channel.get_event()
        outcomes[event.type, event.status] += 1
        if event.type is Event.ADDR_RESOLVED:
            event.id.resolve_route(timeout=2)
    assert outcomes[Event.ROUTE_ERROR, -110] == failures


def test_an_unanswered_connect_is_unreachable(a, b):
    client = routed(a, b)
    b.link.down()
    client.connect()
    event = client.expect(Event.UNREACHABLE)
    assert (event.status, "CM REQ" in event.explain()) == (-110, True)


def test_a_device_disappears_under_a_live_connection(fabric, a, b):
    client, server = established(a, b)
    qp = server.qp
    b.device.remove()
    server.expect(Event.DEVICE_REMOVAL)
    assert qp.context.get_async_event().type is hca.EventType.DEVICE_FATAL
    with pytest.raises(hca.Refusal) as gone:
        server.disconnect()
    with pytest.raises(hca.DeviceError, match="Still held on it: PD") as caught:
        qp.close()
    assert (gone.value.errno, caught.value.errno, b.devices) == (errno.ENODEV, errno.EIO, [])
    server.channel.close()
    client.disconnect()
    assert client.expect(Event.DISCONNECTED).status == -110
    assert leftovers(b) == []


def test_leaked_groups_use_up_the_multicast_lids(fabric, a):
    fabric.sm.multicast_lids = 5
    leaked = [joined(a, f"239.0.0.{n}") for n in range(5)]
    event = joined(a, outcome=Event.MULTICAST_ERROR).event
    assert (event.status, "no multicast LID left" in event.explain()) == (-22, True)
    leaked[0].close()
    fabric.run()
    joined(a)


def test_a_partition_with_no_broadcast_group_refuses_the_join(fabric, a):
    fabric.sa.groups.ipoib_partitions = []
    with pytest.raises(hca.Refusal, match="no such group") as caught:
        a.sa.join(sa.MCMemberRecord(mgid=sa.broadcast_mgid(), pkey=0xFFFF)).wait()
    assert caught.value.errno == errno.EINVAL


def test_a_join_that_the_sa_ignores_fails_with_110(fabric, a):
    fabric.sa.silent = True
    assert joined(a, outcome=Event.MULTICAST_ERROR).event.status == -110


def test_a_multicast_error_can_follow_a_successful_join(fabric, a):
    member = joined(a)
    fabric.faults.event("client_reregister", a)
    assert member.expect(Event.MULTICAST_ERROR).status == -errno.ENETRESET


def test_attaching_without_joining_succeeds_and_delivers_nothing(a, b):
    sender, receiver = joined(a), datagram_id(b)
    receiver.qp.attach_mcast(sender.event.av.dgid, sender.event.av.dlid)
    assert not hears(receiver, sender)
    receiver.join_multicast(GROUP)
    receiver.expect(Event.MULTICAST_JOIN)
    assert hears(receiver, sender)
    receiver.leave_multicast(GROUP)
    assert not hears(receiver, sender)
