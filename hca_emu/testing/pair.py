"""Two hosts with connected QPs, for tests that start from there."""

from .._engine.enums import Access, QPType
from ..check.leaks import excuse
from ..fabric import Fabric

_QUEUE_DEPTH = 64
_BUFFER_BYTES = 8192


class Endpoint:
    """A host with one of everything, which is no leak. `buffer` is the memory of `mr`, open to the peer."""

    def __init__(self, fabric: Fabric, name: str) -> None:
        self.host = fabric.add_host(name)
        self.ctx = self.host.open()
        self.pd = self.ctx.alloc_pd()
        self.channel = self.ctx.create_comp_channel()
        self.cq = self.ctx.create_cq(2 * _QUEUE_DEPTH, channel=self.channel)
        self.buffer = bytearray(_BUFFER_BYTES)
        self.mr = self.pd.reg_mr(self.buffer, Access.ALL)
        self.qp = self.pd.create_qp(QPType.RC, send_cq=self.cq, max_send_wr=_QUEUE_DEPTH, max_recv_wr=_QUEUE_DEPTH)
        excuse(self.ctx, *self.ctx.resources)

    def __repr__(self) -> str:
        return f"<Endpoint {self.host}>"


class Pair:
    """Hosts `client` and `server`, with RC QPs in RTS."""

    def __init__(self, fabric: Fabric) -> None:
        self.client, self.server = Endpoint(fabric, "client"), Endpoint(fabric, "server")
        fabric.connect(self.client.qp, self.server.qp)

    def __repr__(self) -> str:
        return "<Pair of client and server>"
