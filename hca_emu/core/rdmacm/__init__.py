"""rdma_cm: connections and multicast groups by IP address and port."""

from .addresses import UDP_QKEY, Address, PortSpace
from .endpoint import RdmaCMState
from .events import CMError, CMEvent, CMEventType, EventChannel
from .id import CMID
from .stack import RdmaCM

__all__ = [
    "CMID",
    "UDP_QKEY",
    "Address",
    "CMError",
    "CMEvent",
    "CMEventType",
    "EventChannel",
    "PortSpace",
    "RdmaCM",
    "RdmaCMState",
]
