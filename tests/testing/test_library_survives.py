"""The library's own MAD layer, SA, CM and IPoIB under exploration. Use --hca-explore=N for a longer search."""

import contextlib

import pytest
from management import PORT, leftovers

import hca_emu as hca
from hca_emu import Between, mad, sa
from hca_emu.ulp import ipoib

pytestmark = [pytest.mark.hca_explore(40), pytest.mark.hca_fabric(check_leaks=True)]

VENDOR_CLASS = 0x30


def mistreat_mads(fabric):
    fabric.faults.drop(mad=True, maybe=True, times=2)
    fabric.faults.duplicate(1e-3, mad=True, maybe=True)
    fabric.faults.delay(0.5, mad=True, maybe=True)


def test_a_long_mad_and_its_answer_arrive_whole(fabric, hosts):
    a, b = hosts
    mistreat_mads(fabric)
    data = bytes(range(250)) * 3
    server = b.mad.register(VENDOR_CLASS, [mad.Method.SET], lambda asked: server.reply(asked, asked.data[::-1]), oui=1)
    with server, a.mad.register(VENDOR_CLASS, oui=1) as client:
        request = mad.Mad(VENDOR_CLASS, mad.Method.SET, 0x10, data)
        assert client.request(request, b.port.lid, timeout=5, retries=5).data == data[::-1]
    fabric.run_until_idle()
    assert leftovers(a) == leftovers(b) == []


def test_the_sa_ends_up_with_the_members_that_are_left(fabric, hosts):
    fabric.faults.drop(mad=True, maybe=True, times=2)  # No client can undo a join that arrives after its leave.
    fabric.sa.slow(Between(0, 0.25))
    fabric.call_later(Between(0, 1), fabric.sm.restart)
    record = sa.MCMemberRecord(mgid=sa.broadcast_mgid(), pkey=0xFFFF)
    staying, leaving = (host.sa.join(record, rejoin=True) for host in hosts)
    fabric.sleep(0.5)
    leaving.leave()
    fabric.sleep(30)
    assert staying.wait().mgid == record.mgid
    assert list(fabric.sa.groups.members(record.mgid)) == [hosts[0].port]


def test_a_connection_carries_a_message_and_leaves_nothing(fabric, hosts):
    a, b = hosts
    mistreat_mads(fabric)
    fabric.sa.slow(Between(0, 0.5))

    def serve(listener):
        with listener.get_request() as server, server.qp.pd.reg_mr(16) as inbox:
            server.qp.post_recv(inbox)
            server.accept()
            assert server.qp.recv_cq.wait()[0].ok
            server.expect(hca.rdmacm.CMEventType.DISCONNECTED)
            server.disconnect()
            return bytes(inbox.buffer[:5])

    with b.rdma_cm.listen(PORT) as listener:
        serving = fabric.spawn(serve, listener)
        with a.rdma_cm.connect(b.address, PORT) as client:
            client.qp.post_send(b"hello")
            assert client.qp.send_cq.wait()[0].ok
            fabric.sleep(30)  # A DREQ that overtakes every RTU would fail the server's accept, as on Linux.
            client.disconnect()
            client.expect(hca.rdmacm.CMEventType.DISCONNECTED)  # Closing sooner would end the DREQ's retries.
        assert serving.join() == b"hello"
    fabric.run_until_idle()
    assert leftovers(a) == leftovers(b) == []


def test_both_ends_may_close_at_any_stage_of_connecting(fabric, hosts):
    a, b = hosts
    mistreat_mads(fabric)
    listener = b.rdma_cm.listen(PORT)

    def serve():
        with listener.get_request() as server:
            server.accept()
            fabric.sleep(1)

    def call():
        with a.rdma_cm.connect(b.address, PORT):
            fabric.sleep(1)

    def until_refused(work):
        with contextlib.suppress(OSError):
            work()

    for work in (serve, call):
        fabric.call_later(Between(0, 2), fabric.spawn(until_refused, work, name=work.__name__).cancel)
    fabric.sleep(3)
    listener.close()
    fabric.run_until_idle()
    assert leftovers(a) == leftovers(b) == []


@pytest.mark.parametrize("mode", ["datagram", "connected"])
def test_ipoib_comes_up_and_rides_out_a_flap_and_new_lids(fabric, hosts, mode):
    fabric.sm.start(after=Between(0, 5))
    fabric.sa.slow(Between(0, 0.25))
    fabric.faults.drop(mad=True, maybe=True)
    fabric.faults.flap(hosts[0], Between(0.001, 2), maybe=True)
    fabric.call_later(Between(6, 8), fabric.sm.reassign_lids)
    with ipoib.Interface(hosts[0], mode=mode) as one, ipoib.Interface(hosts[1], mode=mode) as other:
        one.up()
        other.up()
        for _ in range(2):
            assert one.ping(other.ip, timeout=120) > 0
            fabric.sleep(7)


def test_ipoib_may_go_down_at_any_time_and_come_back(fabric, hosts):
    fabric.sa.slow(Between(0, 0.25))
    with ipoib.Interface(hosts[0]) as one, ipoib.Interface(hosts[1]) as other:
        one.up()
        other.up()
        fabric.sleep(Between(0, 0.5))
        one.down()
        fabric.sleep(Between(0, 0.5))
        one.up()
        assert other.ping(one.ip, timeout=60) > 0
    fabric.sleep(30)
    assert not fabric.sa.groups.members(sa.broadcast_mgid())
