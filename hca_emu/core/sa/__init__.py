"""Subnet administration: the records, and each host's client."""

from .client import Query, SAClient
from .multicast import Membership
from .records import (
    JoinState,
    MCMemberRecord,
    NodeRecord,
    PathRecord,
    PortInfoRecord,
    SAClassPortInfo,
    Selector,
    broadcast_mgid,
)

__all__ = [
    "JoinState",
    "MCMemberRecord",
    "Membership",
    "NodeRecord",
    "PathRecord",
    "PortInfoRecord",
    "Query",
    "SAClassPortInfo",
    "SAClient",
    "Selector",
    "broadcast_mgid",
]
