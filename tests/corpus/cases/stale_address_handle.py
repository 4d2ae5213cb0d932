"""A neighbour cache is flushed while a lookup is under way, which then stores a handle for the old LID."""

import hca_emu as hca


class Neighbours:
    def __init__(self, ctx, host, fixed):
        self.pd, self.host, self.fixed = ctx.alloc_pd(), host, fixed
        self.handles, self.flushes = {}, 0
        ctx.on_event = self.flush

    def flush(self, event):
        self.flushes += 1
        self.handles.clear()

    def handle(self, gid):
        while gid not in self.handles:
            flushes = self.flushes
            try:
                handle = self.pd.create_ah(self.host.sa.path(gid, timeout=0.5).dlid)
            except hca.Timeout:  # the SM has moved
                continue
            if not self.fixed or flushes == self.flushes:
                self.handles[gid] = handle
        return self.handles[gid]


def datagram_qp(pd):
    return pd.create_qp(hca.QPType.UD, send_cq=pd.context.create_cq(256))


def run(fabric, fixed):
    a, b = fabric.add_host("a"), fabric.add_host("b")
    with a.open() as ctx_a, b.open() as ctx_b:
        neighbours, pd_b = Neighbours(ctx_a, a, fixed), ctx_b.alloc_pd()
        sender, receiver = datagram_qp(neighbours.pd), datagram_qp(pd_b)
        fabric.connect(sender, receiver)
        receiver.post_recv(pd_b.reg_mr(256))

        fabric.call_later(hca.Between(0, 2), fabric.sm.reassign_lids)
        fabric.sleep(1)
        neighbours.handle(b.port.gid)
        fabric.sleep(9)
        sender.post_send(b"ping", to=neighbours.handle(b.port.gid).remote(receiver.qp_num, hca.DEFAULT_QKEY))
        assert receiver.recv_cq.wait(timeout=1)[0].ok
