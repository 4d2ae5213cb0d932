"""Check what create_qp was asked for, and size the queues."""

from typing import NamedTuple

from .._engine.enums import QPType
from ..device import Profile
from ..device.sizing import QueueSize, inline_capacity, receive_ring, send_ring
from ..errors import check_range
from .cq import CompletionQueue
from .srq import SharedReceiveQueue


class QPRequest(NamedTuple):
    type: QPType
    send_cq: CompletionQueue
    recv_cq: CompletionQueue | None
    srq: SharedReceiveQueue | None
    sizes: tuple[int | None, ...]  # in the order of QPCaps
    sq_sig_all: bool
    port_num: int
    block_own_multicast: bool


class QPCaps(NamedTuple):
    """The sizes that a QP was granted, which may be more than were asked for."""

    max_send_wr: int
    max_recv_wr: int
    max_send_sge: int
    max_recv_sge: int
    max_inline_data: int


_DEFAULTS = QPCaps(128, 128, 4, 4, 64)
_LIMITS = ("max_qp_wr", "max_qp_wr", "max_sge", "max_sge", "max_inline_data")


def grant(what: str, profile: Profile, request: QPRequest, receives: bool) -> tuple[QPCaps, list[QueueSize]]:
    """The capacities, and the two rings that share its buffer."""
    asked = []
    for name, size, default, limit in zip(QPCaps._fields, request.sizes, _DEFAULTS, _LIMITS, strict=True):
        highest = getattr(profile, limit)
        if not receives and "recv" in name:
            asked.append(0)
        else:
            asked.append(min(default, highest) if size is None else check_range(what, name, size, 0, highest, limit))
    send_wr, recv_wr, send_sge, recv_sge, inline = asked
    send_sge, recv_sge = max(send_sge, 1), max(recv_sge, int(receives))
    send, recv = send_ring(profile, send_wr, send_sge, inline), receive_ring(profile, recv_wr, recv_sge)
    inline = inline_capacity(profile, request.type, send_sge, inline)
    return QPCaps(send.depth, recv.depth, send_sge, recv_sge, inline), [send, recv]
