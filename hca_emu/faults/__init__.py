"""Faults on demand: failed calls, mistreated packets, and things that break. Start from Fabric.faults."""

from .fault import Fault, UnfiredFault
from .names import FALLIBLE_CALLS
from .packets import Hold, Packet
from .plan import Faults

__all__ = ["FALLIBLE_CALLS", "Fault", "Faults", "Hold", "Packet", "UnfiredFault"]
