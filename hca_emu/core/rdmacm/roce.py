"""What rdma_cm works out by itself on RoCE, where InfiniBand asks the SA."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Self

from ...device.gids import gid_of, is_group
from ...errors import Refusal
from ...verbs.neighbours import DEFAULT_HOP_LIMIT
from ..sa import MCMemberRecord, PathRecord
from ..sa.records import EXACT_SELECTORS
from .addresses import Address

if TYPE_CHECKING:
    from ...device.netdev import NetDevice

_PACKET_LIFE = 16  # a time code: 0.27 s


def path_between(netdev: "NetDevice", query: PathRecord, tos: int, ack_timeout: int | None) -> PathRecord:
    return query.replace(
        hop_limit=DEFAULT_HOP_LIMIT,
        traffic_class=tos,
        qos_class=0,
        mtu=netdev.port.raw_info.active_mtu,
        packet_life=ack_timeout - 1 if ack_timeout else _PACKET_LIFE,
        **EXACT_SELECTORS,
    )


class OwnMembership:
    """Stands in for the SA's answer to a join, in the same instant. Attaching a QP is what brings the packets."""

    error = None

    def __init__(
        self, netdev: "NetDevice", group: Address, request: MCMemberRecord, on_change: Callable[[Self], object]
    ) -> None:
        mgid = gid_of(group.ip)
        if not is_group(mgid):
            why = f"{group.ip} is no multicast address, and RoCE has no SA to choose a group"
            raise Refusal("join a multicast group", why, "use one such as 239.1.1.1")
        self.record = request.replace(mgid=mgid, port_gid=netdev.source_gid(mgid), hop_limit=DEFAULT_HOP_LIMIT)
        self._timer = netdev.device.scheduler.call_later(0, lambda: on_change(self))

    def leave(self) -> None:
        self._timer.cancel()
