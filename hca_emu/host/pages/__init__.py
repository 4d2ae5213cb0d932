"""A host's page allocator, simulated with counts: no page of it takes real memory."""

from .allocator import Allocation, Consumer, PageAllocationError, PageAllocator
from .gfp import GFP
from .kernel import KernelRelease
from .oom import OOMTask
from .report import Caller
from .state import MemoryState, Reclaim, Zone
from .watermark import Check, ZoneVerdict

__all__ = [
    "GFP",
    "Allocation",
    "Caller",
    "Check",
    "Consumer",
    "KernelRelease",
    "MemoryState",
    "OOMTask",
    "PageAllocationError",
    "PageAllocator",
    "Reclaim",
    "Zone",
    "ZoneVerdict",
]
