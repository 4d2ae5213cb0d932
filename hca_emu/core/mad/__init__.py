"""Management datagrams: their layouts, and the layer that carries them on QP0 and QP1."""

from .agent import Agent, MadError, Send
from .attributes import (
    ClassPortInfo,
    GUIDInfo,
    LinearForwardingTable,
    MulticastForwardingTable,
    NodeDescription,
    NodeInfo,
    Notice,
    PerfClassPortInfo,
    PKeyTable,
    PortCounters,
    PortCountersExtended,
    PortInfo,
    SMInfo,
    SwitchInfo,
)
from .datagram import Mad, MadAddress, Method, MgmtClass, Status
from .layer import MadLayer
from .record import Bits, Octets, Record, Reserved

__all__ = [
    "Agent",
    "Bits",
    "ClassPortInfo",
    "GUIDInfo",
    "LinearForwardingTable",
    "Mad",
    "MadAddress",
    "MadError",
    "MadLayer",
    "Method",
    "MgmtClass",
    "MulticastForwardingTable",
    "NodeDescription",
    "NodeInfo",
    "Notice",
    "Octets",
    "PKeyTable",
    "PerfClassPortInfo",
    "PortCounters",
    "PortCountersExtended",
    "PortInfo",
    "Record",
    "Reserved",
    "SMInfo",
    "Send",
    "Status",
    "SwitchInfo",
]
