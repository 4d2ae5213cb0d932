"""Two hosts with connected QPs, for tests that start from there."""

from .._engine.enums import Access, QPType
from ..check.leaks import excuse
from ..fabric import Fabric

_QUEUE_DEPTH = 64
_BUFFER_BYTES = 8192


class Endpoint:
    """A new host with one of each verbs object. None of them counts as a leak.

    Attributes:
        host: The host.
        ctx: A context on its device.
        pd: A protection domain.
        channel: The completion channel of `cq`.
        cq: The CQ of both of the QP's queues.
        buffer: 8 KiB of memory.
        mr: The region of `buffer`, open to the peer.
        qp: An RC QP with room for 64 sends and 64 receives.
    """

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
    """Two new hosts whose RC QPs are connected and in RTS, as the `rc_pair` fixture gives them.

    Attributes:
        client: The `Endpoint` on the host named "client".
        server: The `Endpoint` on the host named "server".
    """

    def __init__(self, fabric: Fabric) -> None:
        self.client, self.server = Endpoint(fabric, "client"), Endpoint(fabric, "server")
        fabric.connect(self.client.qp, self.server.qp)

    def __repr__(self) -> str:
        return "<Pair of client and server>"
