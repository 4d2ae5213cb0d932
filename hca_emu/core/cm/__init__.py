"""The InfiniBand connection manager, for code that works in service ids and paths."""

from .connection import Connection
from .exchange import IBCMEventType, Notification, State
from .manager import ConnectionManager, Listener
from .messages import DREP, DREQ, MRA, REJ, REP, REQ, RTU, SIDR_REP, SIDR_REQ, RejectReason, SIDRStatus
from .parameters import ConnParam
from .sidr import SIDRExchange

__all__ = [
    "DREP",
    "DREQ",
    "MRA",
    "REJ",
    "REP",
    "REQ",
    "RTU",
    "SIDR_REP",
    "SIDR_REQ",
    "ConnParam",
    "Connection",
    "ConnectionManager",
    "IBCMEventType",
    "Listener",
    "Notification",
    "RejectReason",
    "SIDRExchange",
    "SIDRStatus",
    "State",
]
