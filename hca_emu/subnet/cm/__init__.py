"""The InfiniBand connection manager, for code that works in service ids and paths."""

from .connection import Connection
from .exchange import Happening, Notification, State
from .lookup import Lookup
from .manager import ConnectionManager, Listener
from .messages import DREP, DREQ, MRA, REJ, REP, REQ, RTU, SIDR_REP, SIDR_REQ, RejectReason, SIDRStatus
from .terms import ConnParam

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
    "Happening",
    "Listener",
    "Lookup",
    "Notification",
    "RejectReason",
    "SIDRStatus",
    "State",
]
