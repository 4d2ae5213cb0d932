"""What a QP, CQ or SRQ takes besides its number.

A process owns its rings and pins them. For kernel code the driver allocates the ring, and an array of work request
ids too, which must be contiguous and so is the first thing to fail on a fragmented host.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

from ..host import pages_touched
from .pools import Lease
from .sizing import QueueSize

if TYPE_CHECKING:
    from ..host.pages import Caller, PageAllocator
    from .device import Device

QueueKind = Literal["qp", "cq", "srq"]

_WRID_BYTES = 8
_VMALLOC_SINCE = (4, 4)
_NORETRY_BEFORE = (2, 6, 26)


class _Habits(NamedTuple):
    direct_pages: int  # a larger ring is built page by page
    one_early_array: bool  # for both queues and before the ring, or one for each and last
    ring_function: str
    callers: dict[str, tuple[str, ...]]  # innermost first


_DRIVERS = {
    "generic": _Habits(2, False, "hca_buf_alloc", {kind: (f"hca_create_{kind}",) for kind in ("qp", "cq", "srq")}),
    "mthca": _Habits(
        4,
        True,
        "mthca_buf_alloc",
        {
            "qp": ("mthca_alloc_qp_common", "mthca_alloc_qp", "mthca_create_qp"),
            "cq": ("mthca_alloc_cq_buf", "mthca_init_cq", "mthca_create_cq"),
            "srq": ("mthca_alloc_srq", "mthca_create_srq"),
        },
    ),
    "mlx4": _Habits(
        2,
        False,
        "mlx4_buf_alloc",
        {
            "qp": ("create_qp_common", "mlx4_ib_create_qp"),
            "cq": ("mlx4_ib_alloc_cq_buf", "mlx4_ib_create_cq"),
            "srq": ("mlx4_ib_create_srq",),
        },
    ),
}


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
        self._habits = _DRIVERS[device.profile.kernel_queues]

    def allocate(self, size: int, slots: list[int]) -> None:
        if self._habits.one_early_array:
            self._take_wrids(sum(slots))
        self._take_ring(size)
        _translate(self._device, self._lease, size)
        if not self._habits.one_early_array:
            for count in slots:
                self._take_wrids(count)

    def _take_ring(self, size: int) -> None:
        from ..host.pages import GFP

        allocator, habits = self._allocator, self._habits
        gives_up = _applies(self._device.profile.dma_noretry, allocator.kernel < _NORETRY_BEFORE)
        gfp = GFP.KERNEL | GFP.NORETRY if gives_up else GFP.KERNEL
        caller = self._caller(f"{size}-byte ring", "dma_alloc_coherent", habits.ring_function)
        self._lease.keep(allocator.dma_buffer(size, gfp, direct_pages=habits.direct_pages, caller=caller))

    def _take_wrids(self, slots: int) -> None:
        allocator = self._allocator
        falls_back = _applies(self._device.profile.wrid_vmalloc, allocator.kernel >= _VMALLOC_SINCE)
        allocate = allocator.kvmalloc if falls_back else allocator.kmalloc
        caller = self._caller(f"array of {slots} work request ids", "kvmalloc_node" if falls_back else "__kmalloc")
        self._lease.keep(allocate(slots * _WRID_BYTES, caller=caller))

    def _caller(self, part: str, *functions: str) -> "Caller":
        from ..host.pages import Caller

        process = self._lease.process
        trace = (*functions, *self._habits.callers[self._kind], f"ib_create_{self._kind}")
        return Caller(process.name, process.pid, trace, f"{self._lease.what}, for want of its {part}")


def _applies(setting: str, by_kernel: bool) -> bool:
    return by_kernel if setting == "by-kernel" else setting == "always"
