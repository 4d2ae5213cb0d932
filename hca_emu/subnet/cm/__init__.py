"""The InfiniBand connection manager, for code that works in service ids and paths."""

from .connection import Connection
from .exchange import Happening, Notification, State
from .lookup import Lookup
from .manager import ConnectionManager, Listener
from .messages import RejectReason, SIDRStatus
from .terms import ConnParam

__all__ = [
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
