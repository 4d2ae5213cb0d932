"""Walk a QP through its states by hand, and see what each mistake is told."""

import hca_emu as hca
from hca_emu import QPState

with hca.Fabric() as fabric:
    host = fabric.add_host()
    ctx = host.open()
    cq = ctx.create_cq(16)
    qp = ctx.alloc_pd().create_qp(hca.QPType.RC, send_cq=cq)
    qp.modify(state=QPState.INIT, port_num=1, pkey_index=0, access=hca.Access.NONE)

    path = {"av": host.port.lid, "path_mtu": 1024, "max_dest_rd_atomic": 1, "min_rnr_timer": 12}
    try:
        qp.modify(state=QPState.RTR, **path)
    except hca.TransitionError as refusal:
        print(refusal)

    # Nothing checks that the peer exists.
    qp.modify(state=QPState.RTR, dest_qp_num=0x999, rq_psn=0, **path)
    qp.modify(state=QPState.RTS, sq_psn=0, timeout=14, retry_cnt=7, rnr_retry=7, max_rd_atomic=1)
    qp.post_send(b"anyone there?")
    print(cq.wait()[0].explain())
    print(f"After {fabric.now:.2f} s the QP is in {qp.state}.")
