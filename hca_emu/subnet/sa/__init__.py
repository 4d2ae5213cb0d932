"""Subnet administration: the records, the server beside the SM, and each host's client."""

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
from .server import SubnetAdministrator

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
    "SubnetAdministrator",
    "broadcast_mgid",
]
