"""A sender checks the port, sends a datagram and never repeats it, so a flap in between loses it."""

import hca_emu as hca


def announce(fabric, host, qp, target, heard, fixed):
    while True:
        host.port.wait_active()
        qp.post_send(b"here", to=target)
        qp.send_cq.wait()
        fabric.sleep(1)
        if not fixed or heard.pending:
            return


def run(fabric, fixed):
    a, b = fabric.add_host("a"), fabric.add_host("b")
    with a.open() as ctx_a, b.open() as ctx_b:
        sender, receiver = (
            ctx.alloc_pd().create_qp(hca.QPType.UD, send_cq=ctx.create_cq(256)) for ctx in (ctx_a, ctx_b)
        )
        fabric.connect(sender, receiver)
        receiver.post_recv(receiver.pd.reg_mr(256))
        target = sender.pd.create_ah(b.port.lid).remote(receiver.qp_num, hca.DEFAULT_QKEY)
        fabric.faults.flap(a, 0.5, maybe=True)
        announce(fabric, a, sender, target, receiver.recv_cq, fixed)
        assert receiver.recv_cq.pending
