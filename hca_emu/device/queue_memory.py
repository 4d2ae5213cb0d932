"""What a QP, CQ or SRQ takes besides its number.

A process owns its rings and pins them. For kernel code the driver allocates the ring, and an array of work request
ids too, which must be contiguous and so is the first thing to fail on a fragmented host.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

from ..host import pages_touched
from .pools import Lease
from .quirks.kernel import QUEUE_QUIRKS
from .sizing import QueueSize

if TYPE_CHECKING:
    from ..host.pages import Caller, PageAllocator
    from .device import Device

QueueKind = Literal["qp", "cq", "srq"]

_WRID_BYTES = 8
_VMALLOC_SINCE = (4, 4)
_NORETRY_BEFORE = (2, 6, 26)


def take_queue_memory(device: "Device", lease: Lease, kind: QueueKind, rings: Sequence[QueueSize]) -> None:
    size = sum(ring.size for ring in rings)
    if not size:
        return
    allocator = device.host.page_allocator
    if lease.process.in_kernel and allocator is not None:
        _KernelQueue(device, allocator, lease, kind).allocate(size, [ring.slots for ring in rings if kind != "cq"])
    else:
        lease.pin(pages_touched(0, size))
        _translate(device, lease, size)


def _translate(device: "Device", lease: Lease, size: int) -> None:
    if device.profile.queue_buffers != "free":
        lease.take(device.pools.mtt, pages_touched(0, size))
        if device.profile.queue_buffers == "mtt+mpt":
            lease.take(device.pools.mpt)


class _KernelQueue:
    def __init__(self, device: "Device", allocator: "PageAllocator", lease: Lease, kind: QueueKind) -> None:
        self._device, self._allocator, self._lease, self._kind = device, allocator, lease, kind
        self._quirks = QUEUE_QUIRKS[device.profile.kernel_queues]

    def allocate(self, size: int, slots: list[int]) -> None:
        if self._quirks.one_early_array:
            self._take_wrids(sum(slots))
        self._take_ring(size)
        _translate(self._device, self._lease, size)
        if not self._quirks.one_early_array:
            for count in slots:
                self._take_wrids(count)

    def _take_ring(self, size: int) -> None:
        from ..host.pages import GFP

        allocator, quirks = self._allocator, self._quirks
        gives_up = _applies(self._device.profile.dma_noretry, allocator.kernel < _NORETRY_BEFORE)
        gfp = GFP.KERNEL | GFP.NORETRY if gives_up else GFP.KERNEL
        caller = self._caller(f"{size}-byte ring", "dma_alloc_coherent", quirks.ring_function)
        self._lease.keep(allocator.dma_buffer(size, gfp, direct_pages=quirks.direct_pages, caller=caller))

    def _take_wrids(self, slots: int) -> None:
        allocator = self._allocator
        falls_back = _applies(self._device.profile.wrid_vmalloc, allocator.kernel >= _VMALLOC_SINCE)
        allocate = allocator.kvmalloc if falls_back else allocator.kmalloc
        caller = self._caller(f"array of {slots} work request ids", "kvmalloc_node" if falls_back else "__kmalloc")
        self._lease.keep(allocate(slots * _WRID_BYTES, caller=caller))

    def _caller(self, part: str, *functions: str) -> "Caller":
        from ..host.pages import Caller

        process = self._lease.process
        trace = (*functions, *self._quirks.callers[self._kind], f"ib_create_{self._kind}")
        return Caller(process.name, process.pid, trace, f"{self._lease.what}, for want of its {part}")


def _applies(setting: str, by_kernel: bool) -> bool:
    return by_kernel if setting == "by-kernel" else setting == "always"
