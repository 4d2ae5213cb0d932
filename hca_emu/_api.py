"""The names that hca_emu offers."""

import importlib
from typing import TYPE_CHECKING

from ._engine.enums import (
    MTU,
    Access,
    EventType,
    GIDType,
    MigrationState,
    Opcode,
    PhysState,
    PortState,
    QPState,
    QPType,
    WCFlags,
    WCOpcode,
    WCStatus,
)
from .check import Finding, FindingsError, FindingWarning
from .device import (
    Device,
    DMAMapping,
    GIDEntry,
    PoolUse,
    Port,
    PortAttributes,
    PortStatistics,
    Profile,
    ProfileError,
    load_profile,
    profile_names,
)
from .errors import (
    BusyError,
    Cancelled,
    ClosedError,
    Deadlock,
    DeviceError,
    ExhaustedError,
    NeedsLiveFabric,
    Oops,
    PostError,
    Refusal,
    Timeout,
    TransitionError,
    UnsupportedError,
)
from .fabric import Fabric, Host, Link, Switch
from .fabric.connect import DEFAULT_QKEY
from .fabric.topology import Topology, TopologyError
from .host import KernelLog, Process
from .sim import Between, Event, Lock, Queue, Task, Timer
from .subnet import SubnetManager
from .trace import Trace
from .verbs import (
    FMR,
    GRH_SIZE,
    MULTICAST_QPN,
    SGE,
    AddressHandle,
    AddressVector,
    AlternatePath,
    AsyncEvent,
    BusRegion,
    CompletionChannel,
    CompletionQueue,
    Context,
    Destination,
    DeviceMemory,
    DeviceRegion,
    FastRegion,
    MemoryRegion,
    MemoryWindow,
    ProtectionDomain,
    QPAttributes,
    QPCaps,
    QPStatus,
    QueuePair,
    RecvWR,
    RemoteAddress,
    SendWR,
    SharedReceiveQueue,
    WorkCompletion,
    XRCDomain,
    XRCReceiveQP,
    transition_keywords,
)

# These are imported only when they are named.
_MODULES = {
    "cm": ".core.cm",
    "events": ".trace.events",
    "mad": ".core.mad",
    "rdmacm": ".core.rdmacm",
    "sa": ".core.sa",
}
_HOMES = {
    "StateDiagram": ".states",
    "read_trace": ".trace.jsonl",
    "state_diagram": ".states",
    "write_timeline": ".render.timeline",
}

if TYPE_CHECKING:
    from .core import cm, mad, rdmacm, sa
    from .render.timeline import write_timeline
    from .states import StateDiagram, state_diagram
    from .trace import events
    from .trace.jsonl import read_trace
else:

    def __getattr__(name):
        if name in _MODULES:
            return importlib.import_module(_MODULES[name], __package__)
        if name in _HOMES:
            return getattr(importlib.import_module(_HOMES[name], __package__), name)
        raise AttributeError(f"module {__package__!r} has no attribute {name!r}")


__all__ = [
    "DEFAULT_QKEY",
    "FMR",
    "GRH_SIZE",
    "MTU",
    "MULTICAST_QPN",
    "SGE",
    "Access",
    "AddressHandle",
    "AddressVector",
    "AlternatePath",
    "AsyncEvent",
    "Between",
    "BusRegion",
    "BusyError",
    "Cancelled",
    "ClosedError",
    "CompletionChannel",
    "CompletionQueue",
    "Context",
    "DMAMapping",
    "Deadlock",
    "Destination",
    "Device",
    "DeviceError",
    "DeviceMemory",
    "DeviceRegion",
    "Event",
    "EventType",
    "ExhaustedError",
    "Fabric",
    "FastRegion",
    "Finding",
    "FindingWarning",
    "FindingsError",
    "GIDEntry",
    "GIDType",
    "Host",
    "KernelLog",
    "Link",
    "Lock",
    "MemoryRegion",
    "MemoryWindow",
    "MigrationState",
    "NeedsLiveFabric",
    "Oops",
    "Opcode",
    "PhysState",
    "PoolUse",
    "Port",
    "PortAttributes",
    "PortState",
    "PortStatistics",
    "PostError",
    "Process",
    "Profile",
    "ProfileError",
    "ProtectionDomain",
    "QPAttributes",
    "QPCaps",
    "QPState",
    "QPStatus",
    "QPType",
    "Queue",
    "QueuePair",
    "RecvWR",
    "Refusal",
    "RemoteAddress",
    "SendWR",
    "SharedReceiveQueue",
    "StateDiagram",
    "SubnetManager",
    "Switch",
    "Task",
    "Timeout",
    "Timer",
    "Topology",
    "TopologyError",
    "Trace",
    "TransitionError",
    "UnsupportedError",
    "WCFlags",
    "WCOpcode",
    "WCStatus",
    "WorkCompletion",
    "XRCDomain",
    "XRCReceiveQP",
    "cm",
    "events",
    "load_profile",
    "load_shim",
    "mad",
    "profile_names",
    "rdmacm",
    "read_trace",
    "sa",
    "state_diagram",
    "transition_keywords",
    "write_timeline",
]


def load_shim() -> None:
    """Let pyverbs and C libraries run on simulated fabrics, through Host.spawn. Call it before they are loaded."""
    from . import inprocess

    inprocess.load_shim()
