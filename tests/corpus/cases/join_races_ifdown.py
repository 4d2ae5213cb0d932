"""A multicast join completes while the interface is going down, and attaches a QP that nobody will detach."""

import hca_emu as hca


class Interface:
    def __init__(self, fabric, ctx, host, fixed):
        self.qp = ctx.alloc_pd().create_qp(hca.QPType.UD, send_cq=ctx.create_cq(256))
        self.membership = host.sa.join(hca.sa.MCMemberRecord(mgid=hca.sa.broadcast_mgid(), pkey=0xFFFF))
        self.attached = None
        self.joiner = fabric.spawn(self.finish_join)
        self.fixed = fixed

    def finish_join(self):
        try:
            record = self.membership.wait()
        except hca.Refusal:  # down() has left the group
            return
        self.qp.attach_mcast(record.mgid, record.mlid)
        self.attached = record

    def down(self):
        self.membership.leave()
        if self.fixed:
            self.joiner.join()
        if self.attached:
            self.qp.detach_mcast(self.attached.mgid, self.attached.mlid)
        self.qp.close()


def run(fabric, fixed):
    host = fabric.add_host("a")
    fabric.sa.slow(hca.Between(0, 2))
    with host.open() as ctx:
        interface = Interface(fabric, ctx, host, fixed)
        fabric.sleep(1)
        interface.down()
        interface.joiner.join()
