"""Protection domains, and the verbs that create things in one."""

import errno
from collections.abc import Iterable
from typing import TYPE_CHECKING

from .._engine.enums import Access, QPType
from ..device.quirks.kernel import QUEUE_QUIRKS
from ..errors import Refusal, check_type
from ..host import Buffer
from .address import SGE, AddressHandle, AddressVector, as_vector
from .calls import verb
from .completion import WorkCompletion
from .cq import CompletionQueue
from .device_memory import DeviceMemory, DeviceRegion
from .keyed import FMR, BusRegion, FastRegion, Keyed, MemoryWindow
from .mr import MemoryRegion, Range
from .qp import QueuePair
from .qp_creation import QPRequest
from .resource import Resource
from .srq import SharedReceiveQueue

if TYPE_CHECKING:
    from .context import Context
    from .xrc import XRCDomain


class ThreadDomain(Resource):
    """A program's promise that one thread uses some queues. The engine's locks are too cheap for that to matter."""

    closing_verb = "dealloc_td"

    def __init__(self, context: "Context") -> None:
        super().__init__(context)
        what = "allocate a thread domain"
        context.require_open(what)
        self.device.require_feature(what, "parent_domains")
        self._publish()

    def __str__(self) -> str:
        return "a thread domain"


class ProtectionDomain(Resource):
    number: int
    closing_verb = "dealloc_pd"

    def __init__(self, context: "Context", parent: "ProtectionDomain | None") -> None:
        super().__init__(context)
        self.on_demand: dict[int, MemoryRegion] = {}  # by lkey
        if parent is None:
            with self._begin("allocate a PD") as lease:
                self.number = lease.take(self.device.pools.pd)
                if context.process.in_kernel and QUEUE_QUIRKS[self.device.profile.kernel_queues].pd_takes_mpt:
                    lease.take(self.device.pools.mpt)
        else:
            what = "allocate a parent domain"
            self.device.require_feature(what, "parent_domains")
            self.number = self.sibling(what, "pd", parent, ProtectionDomain).number
            self.on_demand = parent.on_demand
        self._publish(parent)

    def __str__(self) -> str:
        return f"PD {self.number}"

    @verb()
    def reg_mr(self, buffer: Buffer, access: int = Access.LOCAL_WRITE, *, iova: int | None = None) -> MemoryRegion:
        """Register a buffer, or a new bytearray if given a size."""
        return MemoryRegion(self, buffer, access, iova)

    @verb("reg_mr")
    def reg_range(self, address: int, length: int, access: int, *, iova: int | None = None) -> MemoryRegion:
        """Register memory of the live program that owns this context."""
        return MemoryRegion(self, Range(address, length), access, iova)

    @verb("reg_mr")
    def reg_implicit_mr(self, access: int = Access.LOCAL_WRITE) -> BusRegion:
        """The implicit on-demand region. Python code's address space is whatever Host.dma_map has mapped."""
        self.device.require_feature("register memory on demand", "odp")
        return BusRegion(self, access | Access.ON_DEMAND)

    @verb()
    def advise_mr(self, sges: Iterable[SGE], *, write: bool = False) -> None:
        """Prefetch on-demand pages. Faults cost nothing here, so this only checks its arguments."""
        what = "prefetch pages"
        self.require_open(what)
        self.device.require_feature(what, "odp")
        for address, length, lkey in sges:
            if lkey in self.on_demand:
                self.on_demand[lkey].check_advice(what, address, length, write)
            elif not any(isinstance(user, Keyed) and user.lkey == lkey for user in self.users):
                raise Refusal(what, f"{self} has no region with the lkey {lkey:#x}", errno=errno.ENOENT)
            else:
                raise Refusal(what, f"MR {lkey:#x} is not paged on demand", "register a buffer with ON_DEMAND")

    @verb("reg_mr")
    def reg_dm_mr(self, dm: DeviceMemory, access: int, *, offset: int = 0, length: int | None = None) -> DeviceRegion:
        return DeviceRegion(self, dm, access, offset, length)

    @verb("reg_mr")
    def get_dma_mr(self, access: int = Access.LOCAL_WRITE) -> BusRegion:
        return BusRegion(self, access)

    @verb()
    def alloc_mr(self, max_pages: int) -> FastRegion:
        return FastRegion(self, max_pages)

    @verb()
    def alloc_fmr(self, access: int, *, max_pages: int, max_maps: int = 32, page_shift: int = 12) -> FMR:
        return FMR(self, access, max_pages, max_maps, page_shift)

    @verb()
    def alloc_mw(self, type: int = 1) -> MemoryWindow:
        return MemoryWindow(self, type)

    @verb()
    def create_ah(self, av: AddressVector | int) -> AddressHandle:
        """An address handle for a path, or for a bare LID."""
        return AddressHandle(self, as_vector(av))

    @verb("create_ah")
    def create_ah_from_wc(self, wc: WorkCompletion, grh: Buffer = None, port_num: int = 1) -> AddressHandle:
        """An address handle that leads back to a datagram's sender. `grh` is the buffer that received it."""
        check_type("answer a datagram", "wc", wc, WorkCompletion)
        return AddressHandle(self, AddressVector.back_to(wc, grh, self.device.port(port_num)))

    @verb()
    def create_srq(
        self, max_wr: int, *, max_sge: int = 1, xrcd: "XRCDomain | None" = None, cq: CompletionQueue | None = None
    ) -> SharedReceiveQueue:
        """With `xrcd` and `cq`, an XRC SRQ."""
        return SharedReceiveQueue(self, max_wr, max_sge, xrcd, cq)

    @verb()
    def create_qp(
        self,
        type: QPType,
        *,
        send_cq: CompletionQueue,
        recv_cq: CompletionQueue | None = None,
        srq: SharedReceiveQueue | None = None,
        max_send_wr: int | None = None,
        max_recv_wr: int | None = None,
        max_send_sge: int | None = None,
        max_recv_sge: int | None = None,
        max_inline_data: int | None = None,
        sq_sig_all: bool = False,
        port_num: int = 1,
        block_own_multicast: bool = False,
    ) -> QueuePair:
        """By default: 128 slots each way, 4 SGEs, 64 bytes inline, and receives complete on send_cq.

        `port_num` is for QP0 and QP1. An XRC_RECV QP comes from XRCDomain.create_qp.
        """
        sizes = (max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data)
        return QueuePair(self, QPRequest(type, send_cq, recv_cq, srq, sizes, sq_sig_all, port_num, block_own_multicast))
