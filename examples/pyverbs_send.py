"""Send a message over RC with rdma-core's own Python bindings. Only the hosts are particular to the emulator.

hca-emu run -- /usr/bin/python3 examples/pyverbs_send.py
"""

import os

from pyverbs.addr import AHAttr
from pyverbs.cq import CQ
from pyverbs.device import Context
from pyverbs.enums import IBV_ACCESS_LOCAL_WRITE, IBV_QPT_RC, IBV_WC_SUCCESS
from pyverbs.mr import MR
from pyverbs.pd import PD
from pyverbs.qp import QP, QPAttr, QPCap, QPInitAttr
from pyverbs.wr import SGE, RecvWR, SendWR


class Endpoint:
    def __init__(self, host):
        os.environ["HCA_EMU_HOST"] = host  # read whenever devices are listed
        self.context = Context(name="hca0")
        self.pd = PD(self.context)
        self.cq = CQ(self.context, 4)
        self.mr = MR(self.pd, 64, IBV_ACCESS_LOCAL_WRITE)
        self.qp = QP(self.pd, QPInitAttr(qp_type=IBV_QPT_RC, scq=self.cq, rcq=self.cq, cap=QPCap()))

    def connect(self, peer):
        attr = QPAttr()
        attr.dest_qp_num = peer.qp.qp_num
        attr.ah_attr = AHAttr(dlid=peer.context.query_port(1).lid, port_num=1)
        self.qp.to_rts(attr)

    def scatter_list(self, length):
        return [SGE(self.mr.buf, length, self.mr.lkey)]

    def wait(self):
        while not (completions := self.cq.poll()[1]):
            pass
        if completions[0].status != IBV_WC_SUCCESS:
            raise RuntimeError(str(completions[0]))
        return completions[0]


sender, receiver = Endpoint("node0"), Endpoint("node1")
sender.connect(receiver)
receiver.connect(sender)

message = b"hello from node0"
sender.mr.write(message, len(message))
receiver.qp.post_recv(RecvWR(num_sge=1, sg=receiver.scatter_list(64)))
sender.qp.post_send(SendWR(num_sge=1, sg=sender.scatter_list(len(message))))
sender.wait()
print("node1 received", receiver.mr.read(receiver.wait().byte_len, 0))
