"""One end of a connection, with everything that a transport test needs."""

from endpoints import EVERYTHING, OpenHost

import hca_emu as hca
from hca_emu import Access, QPState, QPType

REMOTE = Access.REMOTE_WRITE | Access.REMOTE_READ | Access.REMOTE_ATOMIC
BLANK = 0xEE


def pattern(length, seed=0):
    return (bytes((seed + i) % 199 for i in range(199)) * (length // 199 + 1))[:length]


class End(OpenHost):
    """It has a CQ for each direction, and lets the fabric fall idle before it looks at them."""

    def __init__(self, host, qp_type=QPType.RC, *, size=16384, cqe=256, srq=None, **qp_options):
        super().__init__(host)
        self.send_cq = self.ctx.create_cq(cqe)
        self.recv_cq = self.ctx.create_cq(cqe, channel=self.channel)
        self.memory = bytearray([BLANK]) * size
        self.mr = self.pd.reg_mr(self.memory, EVERYTHING if host.device.profile.max_mw else Access.ALL)
        self.srq = self.pd.create_srq(srq) if srq else None
        self.qp = self.new_qp(qp_type, **qp_options)

    def new_qp(self, qp_type=QPType.RC, **options):
        return self.pd.create_qp(qp_type, send_cq=self.send_cq, recv_cq=self.recv_cq, srq=self.srq, **options)

    def fill(self, data, at=0):
        self.memory[at : at + len(data)] = data
        return self.mr[at : at + len(data)]

    @property
    def untouched(self):
        return self.memory.count(BLANK) == len(self.memory)

    def sent(self):
        self.fabric.run_until_idle()
        return self.send_cq.poll()

    def received(self):
        self.fabric.run_until_idle()
        return self.recv_cq.poll()

    def events(self):
        self.fabric.run_until_idle()
        return super().events()

    def to(self, peer, qkey=hca.DEFAULT_QKEY, **path):
        return self.pd.create_ah(hca.AddressVector(peer.host.port.lid, **path)).remote(peer.qp.qp_num, qkey)

    def bring_up(self, peer, until=QPState.RTS, **overrides):
        """Raise this end of an RC connection by hand, from wherever it is."""
        steps = {
            QPState.INIT: {"pkey_index": 0, "port_num": 1, "access": REMOTE},
            QPState.RTR: {
                "av": peer.host.port.lid,
                "path_mtu": 1024,
                "dest_qp_num": peer.qp.qp_num,
                "rq_psn": 100,
                "max_dest_rd_atomic": 4,
                "min_rnr_timer": 12,
            },
            QPState.RTS: {"sq_psn": 100, "timeout": 14, "retry_cnt": 7, "rnr_retry": 7, "max_rd_atomic": 4},
        }
        for state, attributes in steps.items():
            if self.qp.state < state <= until:
                self.qp.modify(state=state, **{name: overrides.get(name, value) for name, value in attributes.items()})


def ends(fabric, qp_type=QPType.RC, *, profile="generic", **options):
    return [End(fabric.add_host(profile=profile), qp_type, **options) for _ in range(2)]


def pair(fabric, qp_type=QPType.RC, **overrides):
    a, b = ends(fabric, qp_type)
    fabric.connect(a.qp, b.qp, **overrides)
    return a, b


def outcomes(completions):
    return [(wc.wr_id, wc.status.name) for wc in completions]


def statuses(completions):
    return [wc.status.name for wc in completions]
