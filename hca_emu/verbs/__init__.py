"""The verbs objects. Python code holds them itself; for a live program, the supervisor does."""

from .._engine import GRH_SIZE, MULTICAST_QPN
from .._engine.rules import transition_keywords
from ..host.calls import Call
from .address import SGE, AddressHandle, AddressVector, Destination, RemoteAddress
from .completion import WorkCompletion
from .context import Context, contexts_of
from .cq import CompletionChannel, CompletionQueue
from .device_memory import DeviceMemory, DeviceRegion
from .events import AsyncEvent
from .keyed import FMR, BusRegion, FastRegion, Keyed, MemoryWindow
from .mr import MemoryRegion, Range
from .pd import ProtectionDomain, ThreadDomain
from .qp import QueuePair
from .qp_creation import QPCaps
from .qp_state import AlternatePath, BaseQP, QPAttributes, QPChanges, QPStatus
from .registry import Registry
from .requests import RecvWR, SendWR
from .resource import Resource
from .srq import SharedReceiveQueue
from .xrc import XRCDomain, XRCReceiveQP
