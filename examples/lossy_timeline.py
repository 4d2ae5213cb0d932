"""A ping-pong on a fabric that loses packets, drawn as a timeline page in the current directory."""

import hca_emu as hca
from hca_emu.testing import Pair

with hca.Fabric(seed=3, trace=True) as fabric:
    pair = Pair(fabric)
    fabric.faults.drop(chance=0.15)
    for _ in range(10):
        for sender, receiver in ((pair.client, pair.server), (pair.server, pair.client)):
            receiver.qp.post_recv(receiver.mr)
            sender.qp.post_send(b"ping")
            sender.cq.wait()
            receiver.cq.wait()

hca.write_timeline(fabric.trace, "lossy.html", title="A lossy ping-pong")
print(f"{len(fabric.trace.of(hca.events.PacketDropped))} packets were dropped: see lossy.html")
