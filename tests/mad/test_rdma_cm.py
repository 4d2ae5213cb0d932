import contextlib
import errno
import select
import time

import pytest
from management import PORT, established, leftovers, listener, names, routed, watch

import hca_emu as hca
from hca_emu.core.rdmacm import CMError, PortSpace
from hca_emu.core.rdmacm import CMEventType as Event


def refusal(call, *args, **keywords):
    with pytest.raises(hca.Refusal) as caught:
        call(*args, **keywords)
    return caught.value


@pytest.mark.parametrize("profile", hca.profile_names())
def test_a_connection_carries_sends_and_reads_on_every_card(fabric, profile):
    client, server = established(fabric.add_host(profile=profile), fabric.add_host())
    near, far = (
        end.qp.pd.reg_mr(bytearray(text), hca.Access.ALL) for end, text in [(client, b"near"), (server, b"far!")]
    )
    client.qp.post_read(near, far.remote())
    client.qp.post_recv()
    server.qp.post_send()
    assert [wc.ok for wc in client.qp.send_cq.wait(2)] == [True, True]
    assert (near.buffer, client.remote, client.local) == (b"far!", server.local, server.remote)


def test_the_offers_set_the_qps(a, b):
    listening, client = listener(b), routed(a, b)
    client.set_option(ack_timeout=9)
    client.connect(b"hello", initiator_depth=4, responder_resources=2, retry_count=3, rnr_retry_count=5)
    server = listening.get_request()
    assert server.event.private_data == b"hello".ljust(56, b"\0")
    server.accept(b"welcome", rnr_retry_count=1)
    assert client.expect(Event.ESTABLISHED).private_data == b"welcome".ljust(196, b"\0")
    fields = ("max_rd_atomic", "max_dest_rd_atomic", "retry_cnt", "rnr_retry", "timeout")
    settings = [[getattr(end.qp.query(), name) for name in fields] for end in (client, server)]
    assert settings == [[4, 2, 3, 1, 9], [2, 4, 3, 5, 19]]


def test_a_qp_of_ones_own_is_moved_by_hand(a, b):
    listening, client, ctx = listener(b), a.rdma_cm.create_id(), a.open()
    qp = ctx.alloc_pd().create_qp(hca.QPType.RC, send_cq=ctx.create_cq(4))
    a.fabric.spawn(lambda: listening.get_request().accept())
    client.resolve_addr(b.address, PORT)
    client.resolve_route()
    client.connect(qp_num=qp.qp_num)
    for state in (hca.QPState.INIT, hca.QPState.RTR, hca.QPState.RTS):
        qp.modify(**client.init_qp_attr(state))
    client.establish()
    assert listening.channel.get_event().type is Event.ESTABLISHED


def test_a_first_completion_stands_in_for_a_lost_rtu(fabric, a, b):
    fabric.faults.drop(mad="cm.RTU")
    listening, client = listener(b), routed(a, b)
    client.connect()
    server = listening.get_request()
    server.qp.post_recv()
    server.accept()
    client.expect(Event.ESTABLISHED)
    client.qp.post_send()
    assert server.qp.recv_cq.wait()[0].ok
    server.notify()
    server.expect(Event.ESTABLISHED, timeout=0)
    fabric.run()
    assert refusal(server.notify).errno == errno.EISCONN


@pytest.mark.parametrize("crossing", [False, True])
def test_a_disconnect_flushes_both_ends_and_ends_in_timewait(fabric, a, b, crossing):
    client, server = ends = established(a, b)
    for end in ends:
        end.qp.post_recv()
    client.disconnect()
    if crossing:
        server.disconnect()
    for end in (server, client):
        end.expect(Event.DISCONNECTED)
        end.disconnect()
    for end in ends:
        assert end.qp.recv_cq.wait()[0].status is hca.WCStatus.WR_FLUSH_ERR
        end.expect(Event.TIMEWAIT_EXIT)
        end.channel.close()
    assert (round(fabric.now), leftovers(a), leftovers(b)) == (2, [], [])


def test_a_process_that_dies_disconnects_and_frees_its_port(a, b):
    process = b.add_process("server")
    client, _ = established(a, b, process)
    process.close()
    client.expect(Event.DISCONNECTED)
    assert listener(b).local.port == PORT


def test_a_server_that_takes_its_time_is_covered_by_an_mra(fabric, a, b):
    listening, client, seen = listener(b), routed(a, b), watch(fabric, mad="cm")
    client.connect()
    server = listening.get_request()
    fabric.sleep(200)
    server.accept()
    client.expect(Event.ESTABLISHED)
    assert names(seen)[:3] == ["REQ", "REQ", "MRA"]


def test_requests_beyond_the_backlog_get_in_at_their_next_try(fabric, a, b):
    listening = listener(b, backlog=1)
    for client in (routed(a, b), routed(a, b)):
        client.connect()
    fabric.sleep(1)
    assert [(listening.get_request().accept(), int(fabric.now))[1] for _ in range(2)] == [1, 6]


def test_closing_a_listener_rejects_its_unread_requests(fabric, a, b):
    listening, client = listener(b), routed(a, b)
    client.connect()
    fabric.sleep(1)
    listening.close()
    assert client.expect(Event.REJECTED).status == 28
    assert (listening.channel.take(), b.rdma_cm.ids) == (None, {})


def test_migration_takes_the_unread_requests_along(fabric, a, b):
    listening, client, new = listener(b), routed(a, b), b.rdma_cm.create_event_channel()
    old = listening.channel
    client.connect()
    fabric.sleep(1)
    client.close()
    fabric.sleep(1)
    listening.migrate(new)
    assert (old.take(), new.take().type, new.take().type) == (None, Event.CONNECT_REQUEST, Event.REJECTED)


@pytest.mark.parametrize("address", ["127.0.0.1", "127.0.10.1", "::1"])
def test_a_host_connects_to_itself(fabric, a, address):
    listening = a.rdma_cm.listen(PORT)
    fabric.spawn(lambda: listening.get_request().accept(b"me"))
    assert a.rdma_cm.connect(address, PORT).event.private_data[:2] == b"me"


def test_addresses_are_checked(fabric, a, b):
    listener(a)
    assert refusal(a.rdma_cm.listen, PORT, a.address).errno == errno.EADDRNOTAVAIL
    assert refusal(a.rdma_cm.listen, 1, b.address).errno == errno.EADDRNOTAVAIL
    assert "is no IP address" in str(refusal(a.rdma_cm.connect, "b", 1))
    assert "port is 70000" in str(refusal(a.rdma_cm.listen, 70000))
    assert "no host has that address" in str(refusal(a.rdma_cm.connect, "127.0.10.9", 1))
    assert "room for 56" in str(refusal(a.rdma_cm.connect, b.address, 1, bytes(57)))
    assert "is new" in str(refusal(b.rdma_cm.create_id().connect))
    assert (len(a.rdma_cm.ids), a.process.contexts) == (1, [])


def test_resolving_waits_for_a_late_sm_until_its_timeout():
    with hca.Fabric() as fabric:
        a, b = fabric.add_host(), fabric.add_host()
        fabric.sm.start(after=3)
        error = refusal(a.rdma_cm.resolve, b.address, PORT)
        assert (error.event.type, error.errno, "is INIT" in str(error)) == (Event.ADDR_ERROR, errno.ETIMEDOUT, True)
        assert a.rdma_cm.resolve(b.address, PORT).path.dlid == b.port.lid


def test_a_datagram_id_looks_its_peer_up(a, b):
    unheard = routed(a, b, space=PortSpace.UDP)
    unheard.connect()
    assert unheard.expect(Event.UNREACHABLE).status == 1
    listening, client = listener(b, PortSpace.UDP), routed(a, b, space=PortSpace.UDP)
    client.connect()
    server = listening.get_request()
    server.qp.post_recv(mr := server.qp.pd.reg_mr(42, hca.Access.LOCAL_WRITE))
    server.accept()
    found = client.expect(Event.ESTABLISHED)
    client.qp.post_send(b"hi", to=client.qp.pd.create_ah(found.av).remote(found.qp_num, found.qkey))
    assert (server.qp.recv_cq.wait()[0].ok, mr.buffer[40:]) == (True, b"hi")


def test_a_blocking_call_raises_the_event_that_came_instead(a, b):
    with pytest.raises(CMError, match="nothing listens") as caught:
        a.rdma_cm.connect(b.address, PORT)
    assert (caught.value.errno, caught.value.event.status, leftovers(a)) == (errno.ECONNREFUSED, 8, [])


def test_the_same_code_connects_on_the_real_clock():
    with hca.Fabric(live=True) as fabric:
        a, b = fabric.add_host(), fabric.add_host()
        fabric.faults.drop(mad="sa.PathRecord", nth=1)
        task, deadline = fabric.spawn(established, a, b), time.monotonic() + 60
        while not task.done and time.monotonic() < deadline:
            fabric.scheduler.run_due()
            select.select([], [], [], 0.001)
        assert [end.qp.state for end in task.join()] == [hca.QPState.RTS] * 2


def test_a_server_that_has_used_up_its_device_still_hears_and_rejects(fabric, a):
    b = fabric.add_host(max_cq=8)
    listening, ctx = listener(b), b.open()
    with pytest.raises(hca.ExhaustedError):
        [ctx.create_cq(1) for _ in range(9)]
    client = routed(a, b)
    client.connect()
    assert refusal(listening.get_request).errno == errno.ENOMEM
    assert client.expect(Event.REJECTED).status == 28


@pytest.mark.parametrize("where", ["a", "b"])
def test_connections_are_made_after_the_sm_moves_and_renumbers(fabric, a, b, where):
    old_lid = a.sa.path(b.port.gid).dlid
    fabric.sm.restart(port=fabric.hosts[where], reassign_lids=True)
    fabric.run()
    client, _ = established(a, b)
    assert old_lid != client.path.dlid == b.port.lid
    assert a.port.query().sm_lid == fabric.hosts[where].port.lid


@pytest.mark.parametrize("profile", ["generic", "mthca", "mlx4"])
def test_a_host_whose_pools_are_full_still_connects(fabric, a, profile):
    small = fabric.add_host(profile=profile, max_cq=3, max_pd=3, max_mr=16, max_ah=1, max_qp_wr=8, max_cqe=31)
    ctx = small.open()
    pd, cq = ctx.alloc_pd(), ctx.create_cq(16)
    qp = pd.create_qp(hca.QPType.RC, send_cq=cq)
    for make in (ctx.alloc_pd, lambda: ctx.create_cq(1), pd.get_dma_mr, lambda: pd.create_ah(a.port.lid)):
        with contextlib.suppress(hca.ExhaustedError):
            while True:
                make()
    qp.close()
    listening, client = listener(a), routed(small, a, pd=pd, send_cq=cq)
    full = small.device.pools.use()
    client.connect()
    listening.get_request().accept()
    client.expect(Event.ESTABLISHED)
    small.mad.close()
    assert small.device.pools.use() == full


def test_uc_qps_connect_and_carry_data(a, b):
    listening = listener(b, PortSpace.IB)
    client = a.rdma_cm.create_id(space=PortSpace.IB, qp_type=hca.QPType.UC)
    client.resolve_addr(b.address, PORT)
    client.resolve_route()
    client.create_qp()
    connecting = a.fabric.spawn(client.connect)
    server = listening.get_request()
    server.qp.post_recv(inbox := server.qp.pd.reg_mr(5))
    server.accept()
    connecting.join()
    client.qp.post_send(b"hello")
    assert server.qp.recv_cq.wait()[0].ok
    assert (server.qp.type, inbox.buffer) == (hca.QPType.UC, b"hello")


def test_an_xrc_sender_connects_to_a_receiving_qp(a, b):
    ctx, listening = b.open(), listener(b, PortSpace.IB)
    xrcd, cq, pd = ctx.open_xrcd(), ctx.create_cq(4), ctx.alloc_pd()
    srq, target = pd.create_srq(4, xrcd=xrcd, cq=cq), xrcd.create_qp()
    srq.post_recv(inbox := pd.reg_mr(5))
    client = a.rdma_cm.create_id(space=PortSpace.IB, qp_type=hca.QPType.XRC_SEND)
    client.resolve_addr(b.address, PORT)
    client.resolve_route()
    client.create_qp()
    connecting = a.fabric.spawn(client.connect)
    server = listening.expect(Event.CONNECT_REQUEST).id
    for state in (hca.QPState.INIT, hca.QPState.RTR, hca.QPState.RTS):
        target.modify(**server.init_qp_attr(state))
    server.accept(qp_num=target.qp_num)
    connecting.join()
    client.qp.post_send(b"hello", srq_num=srq.number)
    assert [cq.wait()[0].ok, client.qp.send_cq.wait()[0].ok] == [True, True]
    assert (server.qp_type, inbox.buffer) == (hca.QPType.XRC_RECV, b"hello")
