"""Find a race in code that is written on pyverbs and knows nothing of the emulator.

pytest -o hca_shim=true examples/test_pyverbs_race.py                      both pass
pytest -o hca_shim=true examples/test_pyverbs_race.py --hca-explore=100    the hasty server fails
"""

import pytest
from pyverbs.addr import AHAttr
from pyverbs.cq import CQ
from pyverbs.device import Context
from pyverbs.enums import IBV_ACCESS_LOCAL_WRITE, IBV_QPT_RC, IBV_WC_SUCCESS
from pyverbs.mr import MR
from pyverbs.pd import PD
from pyverbs.qp import QP, QPAttr, QPCap, QPInitAttr
from pyverbs.wr import SGE, RecvWR, SendWR


class Connection:
    """`tell` and `hear` are a side channel to the peer: a socket in production."""

    def __init__(self, tell, hear):
        self.context = Context(name="hca0")
        pd = PD(self.context)
        self.cq = CQ(self.context, 4)
        self.mr = MR(pd, 64, IBV_ACCESS_LOCAL_WRITE)
        self.qp = QP(pd, QPInitAttr(qp_type=IBV_QPT_RC, scq=self.cq, rcq=self.cq, cap=QPCap()))
        tell((self.context.query_port(1).lid, self.qp.qp_num))
        attr = QPAttr()
        lid, attr.dest_qp_num = hear()
        attr.ah_attr = AHAttr(dlid=lid, port_num=1)
        self.qp.to_rts(attr)

    def expect(self):
        self.qp.post_recv(RecvWR(num_sge=1, sg=[SGE(self.mr.buf, 64, self.mr.lkey)]))

    def send(self, data):
        self.mr.write(data, len(data))
        self.qp.post_send(SendWR(num_sge=1, sg=[SGE(self.mr.buf, len(data), self.mr.lkey)]))

    def wait(self):
        while not (completions := self.cq.poll()[1]):
            pass
        assert completions[0].status == IBV_WC_SUCCESS
        return self.mr.read(completions[0].byte_len, 0)


def hasty_server(tell, hear):
    connection = Connection(tell, hear)
    tell("ready")
    connection.expect()
    return connection.wait()


def careful_server(tell, hear):
    connection = Connection(tell, hear)
    connection.expect()
    tell("ready")
    return connection.wait()


def client(tell, hear):
    connection = Connection(tell, hear)
    hear()
    connection.send(b"hello")
    connection.wait()


@pytest.mark.parametrize("server", [hasty_server, careful_server])
def test_the_greeting_arrives(fabric, server):
    there, back = fabric.queue(), fabric.queue()
    fabric.add_host("client").spawn(client, there.put, back.get)
    assert fabric.add_host("server").run(server, back.put, there.get) == b"hello"
