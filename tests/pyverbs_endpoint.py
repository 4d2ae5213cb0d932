"""One end of an RC connection, on nothing but pyverbs. It runs wherever it finds a device."""

from typing import NamedTuple

from pyverbs import enums
from pyverbs.addr import AHAttr
from pyverbs.cq import CQ, CompChannel
from pyverbs.device import Context
from pyverbs.mr import MR
from pyverbs.pd import PD
from pyverbs.qp import QP, QPAttr, QPCap, QPInitAttr
from pyverbs.wr import SGE, RecvWR, SendWR

ACCESS = enums.IBV_ACCESS_LOCAL_WRITE | enums.IBV_ACCESS_REMOTE_WRITE


class Address(NamedTuple):
    lid: int
    qp_num: int
    buffer: int
    rkey: int


class Endpoint:
    def __init__(self, size=64, depth=8):
        self.context = Context(name="hca0")
        self.pd = PD(self.context)
        self.channel = CompChannel(self.context)
        self.cq = CQ(self.context, 2 * depth, None, self.channel)
        self.mr = MR(self.pd, size, ACCESS)
        self.qp = QP(self.pd, QPInitAttr(enums.IBV_QPT_RC, scq=self.cq, rcq=self.cq, cap=QPCap(depth, depth)))

    def address(self):
        return Address(self.context.query_port(1).lid, self.qp.qp_num, self.mr.buf, self.mr.rkey)

    def connect(self, peer, rnr_retry=7):
        attr = QPAttr()
        attr.qp_access_flags, attr.dest_qp_num = ACCESS, peer.qp_num
        attr.ah_attr = AHAttr(dlid=peer.lid, port_num=1)
        attr.timeout, attr.retry_cnt, attr.rnr_retry, attr.min_rnr_timer = 14, 7, rnr_retry, 1
        self.qp.to_rts(attr)
        self.peer = peer

    def meet(self, line, **settings):
        """Connect to whoever holds the other end of the line."""
        line.tell(self.address())
        self.connect(line.hear(), **settings)

    def post_recv(self, offset=0, length=None):
        sge = SGE(self.mr.buf + offset, length or self.mr.length - offset, self.mr.lkey)
        self.qp.post_recv(RecvWR(offset, 1, [sge]))

    def post(self, length, opcode=enums.IBV_WR_SEND, offset=0):
        wr = SendWR(opcode=opcode, num_sge=1, sg=[SGE(self.mr.buf + offset, length, self.mr.lkey)])
        wr.set_wr_rdma(self.peer.rkey, self.peer.buffer)
        self.qp.post_send(wr)

    def post_send(self, data, offset=0):
        self.mr.write(data, len(data), offset)
        self.post(len(data), offset=offset)

    def poll(self):
        return next(iter(self.cq.poll()[1]), None)

    def wait(self):
        while not (wc := self.poll()):
            pass
        assert wc.status == enums.IBV_WC_SUCCESS, f"a request failed with status {wc.status}"
        return wc

    def received(self, wc):
        return self.mr.read(wc.byte_len, wc.wr_id)


class Line(NamedTuple):
    """One end of a side channel, in place of a TCP connection."""

    tell: object
    hear: object


def lines(fabric):
    there, back = fabric.queue("the side channel"), fabric.queue("the side channel")
    return Line(there.put, back.get), Line(back.put, there.get)


def connected_pair(fabric, **sizes):
    """Two connected endpoints, each with its host as `host`."""
    ends = []
    for name in "ab":
        host = fabric.add_host(name)
        ends.append(host.run(lambda: Endpoint(**sizes)))
        ends[-1].host = host
    for end, peer in (ends, ends[::-1]):
        end.connect(peer.address())
    return ends
