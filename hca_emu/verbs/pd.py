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
    """The scope within which QPs may use regions, windows and address handles. `Context.alloc_pd` makes one.

    A verb raises `ExhaustedError` if one of the device's pools is empty, and `UnsupportedError` if the profile lacks
    the feature.
    """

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
        """Register memory.

        The buffer cannot be freed or resized until the region is closed. The caller may read and write it, apart from
        what an unfinished request uses.

        Args:
            buffer: Any contiguous buffer, or the size of a new `bytearray`, which is then `mr.buffer`.
            access: `Access` flags. REMOTE_WRITE and REMOTE_ATOMIC need LOCAL_WRITE. An ON_DEMAND region pins nothing
                and takes no MTT entries.
            iova: The address of the first byte in work requests. Unlike on hardware, the default is not the buffer's
                own address: it is page-aligned, and the same in every run.

        Raises:
            Refusal: The buffer is empty or the access is invalid (EINVAL). The buffer is not contiguous, or it is
                read-only and the access allows writing or binding (EFAULT). The process's `memlock` is 0 (EPERM).
            ExhaustedError: The MPT, the MTT, the process's `memlock` or the host's memory has run out.
        """
        return MemoryRegion(self, buffer, access, iova)

    @verb("reg_mr")
    def reg_range(self, address: int, length: int, access: int, *, iova: int | None = None) -> MemoryRegion:
        """Register memory of the live program that owns this context.

        :meta private:
        """
        return MemoryRegion(self, Range(address, length), access, iova)

    @verb("reg_mr")
    def reg_implicit_mr(self, access: int = Access.LOCAL_WRITE) -> BusRegion:
        """Register the implicit on-demand region. In Python it covers whatever `Host.dma_map` has mapped."""
        self.device.require_feature("register memory on demand", "odp")
        return BusRegion(self, access | Access.ON_DEMAND)

    @verb()
    def advise_mr(self, sges: Iterable[SGE], *, write: bool = False) -> None:
        """Prefetch pages of on-demand regions. Page faults cost nothing here, so this only checks its arguments.

        Raises:
            Refusal: An lkey is unknown (ENOENT), its region is not on demand (EINVAL), a range is outside it (EFAULT),
                or `write` is set and it lacks LOCAL_WRITE (EPERM).
        """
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
        """Register `length` bytes of device memory from `offset`, by default up to its end.

        `access` must include ZERO_BASED. `dm` cannot be closed before the region.
        """
        return DeviceRegion(self, dm, access, offset, length)

    @verb("reg_mr")
    def get_dma_mr(self, access: int = Access.LOCAL_WRITE) -> BusRegion:
        """Return a region that covers every mapping of `Host.dma_map`, as kernel code uses."""
        return BusRegion(self, access)

    @verb()
    def alloc_mr(self, max_pages: int) -> FastRegion:
        """Allocate a fast-registration region for up to `max_pages` pages. It is invalid until it is registered."""
        return FastRegion(self, max_pages)

    @verb()
    def alloc_fmr(self, access: int, *, max_pages: int, max_maps: int = 32, page_shift: int = 12) -> FMR:
        """Allocate a fast memory region.

        Args:
            access: The `Access` flags of every mapping.
            max_pages: The most pages in one mapping.
            max_maps: How often it can be mapped between two unmaps.
            page_shift: The logarithm to base 2 of its page size.
        """
        return FMR(self, access, max_pages, max_maps, page_shift)

    @verb()
    def alloc_mw(self, type: int = 1) -> MemoryWindow:
        """Allocate a memory window of type 1 or 2. Bind it with `QueuePair.post_bind`."""
        return MemoryWindow(self, type)

    @verb()
    def create_ah(self, av: AddressVector | int) -> AddressHandle:
        """Create an address handle from an `AddressVector` or a LID.

        Raises:
            Refusal: The slot `sgid_index` is empty (ENODATA) or beyond the table (EINVAL). On RoCE also: there is no
                `dgid`, or the two GIDs are of different IP versions (EINVAL); nobody answers for the `dgid`
                (ETIMEDOUT); or no route leads to it (ENETUNREACH).
        """
        return AddressHandle(self, as_vector(av))

    @verb("create_ah")
    def create_ah_from_wc(self, wc: WorkCompletion, grh: Buffer = None, port_num: int = 1) -> AddressHandle:
        """Create an address handle that leads back to the sender of a datagram.

        Args:
            wc: The completion of its receive.
            grh: The buffer that received it, which is needed if it came with a GRH. It is read at once.
            port_num: The port that it came in by.
        """
        check_type("answer a datagram", "wc", wc, WorkCompletion)
        return AddressHandle(self, AddressVector.back_to(wc, grh, self.device.port(port_num)))

    @verb()
    def create_srq(
        self, max_wr: int, *, max_sge: int = 1, xrcd: "XRCDomain | None" = None, cq: CompletionQueue | None = None
    ) -> SharedReceiveQueue:
        """Create a shared receive queue for `max_wr` receives of up to `max_sge` pieces each.

        With `xrcd` and `cq` it is an XRC SRQ, whose receives complete on `cq`. Senders pass its `number` as `srq_num`.
        """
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
        """Create a queue pair, in RESET. `qp.cap` holds the sizes granted, which may be more than were asked for.

        A default that is above the profile's limit is lowered to it.

        Args:
            type: RC, UC, UD, XRC_SEND, SMI (QP0) or GSI (QP1). An XRC_RECV QP comes from `XRCDomain.create_qp`.
            send_cq: Where sends complete.
            recv_cq: Where receives complete, by default `send_cq`.
            srq: A shared queue to take receives from, instead of a queue of its own.
            max_send_wr: The slots of the send queue, by default 128.
            max_recv_wr: The slots of the receive queue, by default 128.
            max_send_sge: The most pieces in one send, by default 4.
            max_recv_sge: The most pieces in one receive, by default 4.
            max_inline_data: The most bytes in an inline send, by default 64.
            sq_sig_all: Whether every send gets a completion, even with `signaled=False`.
            port_num: The port of a QP0 or QP1.
            block_own_multicast: Whether the QP is spared its own multicast datagrams.

        Raises:
            Refusal: A size is above the profile's limit, or an object belongs to another context.
            BusyError: The port already has that QP0 or QP1.
        """
        sizes = (max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data)
        return QueuePair(self, QPRequest(type, send_cq, recv_cq, srq, sizes, sq_sig_all, port_num, block_own_multicast))
