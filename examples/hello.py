"""Send one message between two hosts."""

import hca_emu as hca

with hca.Fabric() as fabric:
    pd_a = fabric.add_host("a").open().alloc_pd()
    pd_b = fabric.add_host("b").open().alloc_pd()
    sender = pd_a.create_qp(hca.QPType.RC, send_cq=pd_a.context.create_cq(16))
    receiver = pd_b.create_qp(hca.QPType.RC, send_cq=pd_b.context.create_cq(16))
    fabric.connect(sender, receiver)

    inbox = pd_b.reg_mr(bytearray(64))
    receiver.post_recv(inbox)
    sender.post_send(b"hello")
    (wc,) = receiver.recv_cq.wait()
    print(inbox.buffer[: wc.byte_len].decode())
