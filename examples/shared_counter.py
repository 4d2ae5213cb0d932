"""Three tasks add to one remote counter over a bad fabric. Retries never make an atomic count twice."""

import sys

import hca_emu as hca


def client(host: hca.Host, counter: hca.MemoryRegion) -> int:
    ctx = host.open()
    pd, cq = ctx.alloc_pd(), ctx.create_cq(16)
    qp = pd.create_qp(hca.QPType.RC, send_cq=cq)
    host.fabric.connect(qp, counter.pd.create_qp(hca.QPType.RC, send_cq=counter.context.create_cq(1)))
    old_value = pd.reg_mr(8)
    for _ in range(100):
        qp.post_fetch_add(old_value, counter.remote(), 1)
        (wc,) = cq.wait()
        assert wc.ok, wc.explain()
    return qp.status().retransmissions


with hca.Fabric(seed=7) as fabric:
    counter = fabric.add_host("server").open().alloc_pd().reg_mr(8, hca.Access.ALL)
    fabric.impair(loss=0.05, duplication=0.05)
    tasks = [fabric.spawn(client, fabric.add_host(), counter) for _ in range(3)]
    retransmissions = sum(task.join() for task in tasks)
    print(f"counter = {int.from_bytes(counter.buffer, sys.byteorder)} after {retransmissions} retransmissions")
