"""What the stored trace and tokens were made from. A change here outdates them."""

import hca_emu as hca
from hca_emu.testing import Pair


def lost_ack(fabric):
    pair = Pair(fabric)
    fabric.faults.drop(kind="ack", nth=1)
    pair.client.cq.req_notify()
    pair.client.qp.post_write(pair.client.mr, pair.server.mr.remote(), wr_id=7)
    pair.client.buffer[0] = 1
    pair.client.channel.get_event().ack_events()
    pair.client.cq.poll()
    pair.client.host.sa.path(pair.server.host.port.gid)
    pair.server.host.link.down()
    fabric.trace.note("the end")


def poll_then_arm(fabric):
    pair = Pair(fabric)

    def receive():
        while not pair.server.cq.poll(1):
            pair.server.cq.req_notify()
            pair.server.channel.get_event().ack_events()

    pair.server.qp.post_recv(pair.server.mr)
    receiving = fabric.spawn(receive)
    fabric.sleep(0.001)
    pair.client.qp.post_send(b"hello")
    receiving.join()


def late_sm(fabric):
    host = fabric.add_host("a")
    fabric.sm.start(after=hca.Between(0, 60))
    fabric.sleep(20)
    if not host.port.lid:
        raise TimeoutError("no LID")


def lost_rtu(fabric):
    a, b = fabric.add_host("a"), fabric.add_host("b")
    fabric.faults.drop(mad="cm.RTU", maybe=True)
    with b.rdma_cm.listen(7471) as listener:
        connecting = fabric.spawn(a.rdma_cm.connect, b.address, 7471)
        with listener.get_request() as server:
            with fabric.timeout(1):
                server.accept()
            connecting.join().close()
