"""Registered memory."""

import contextlib
import errno
from typing import TYPE_CHECKING, NamedTuple

from .._engine import PAGE_SIZE, SUPERVISOR_SPACE
from .._engine.enums import Access, MRKind
from ..device import Lease
from ..errors import Refusal, check_range
from ..host import Buffer, Pin, pages_touched
from .calls import verb
from .keyed import U64_MAX, Keyed, check_access
from .walk import Walk

if TYPE_CHECKING:
    from .pd import ProtectionDomain

# Plain ints, since arithmetic on flags is slow.
_ZERO_BASED, _ON_DEMAND = int(Access.ZERO_BASED), int(Access.ON_DEMAND)
_WRITABLE = int(Access.LOCAL_WRITE | Access.MW_BIND)


class Range(NamedTuple):
    """Memory of a live program. Address 0 with length 2^64 - 1, on demand, is all of it."""

    address: int
    length: int


class _Memory(NamedTuple):
    """What a region translates to."""

    source: Buffer
    pin: Pin | None
    address: int
    length: int
    iova: int
    page_offset: int


class MemoryRegion(Keyed):
    """A registered buffer, made by `ProtectionDomain.reg_mr`.

    `mr[a:b]` is an SGE for part of it, `mr` itself stands for all of it, and `mr.remote()` is what a peer needs.

    Attributes:
        buffer: The memory, which cannot be freed or resized until `close`.
        lkey: The key for local access.
        rkey: The key for remote access.
        iova: The address of its first byte in work requests.
        length: Its size in bytes.
    """

    def __init__(self, pd: "ProtectionDomain", source: Buffer, access: int, iova: int | None) -> None:
        super().__init__(pd)
        what = "register memory"
        self._pin: Pin | None = None
        with self._begin(what) as lease, Lease(self.context.process, what) as self._translation:
            access = check_access(what, access)
            memory = self._resolve(what, source, access, iova)
            try:
                self._check(what, memory, access)
                segment = self._translate(self._translation, memory, access)
                self._take_keys(lease)
                self._install(what, memory, access, segment)
            except BaseException:
                if memory.pin is not None:
                    memory.pin.release()
                raise
        self._publish(pd)

    @property
    def access(self) -> Access:
        """The access that it was registered with."""
        return Access(self._access)

    def _facts(self) -> dict[str, object]:
        return super()._facts() | {"access": self.access}

    def walk(self, iova: int) -> Walk:
        """Follow the address `iova` through the MPT and the MTT, as the device does. The result prints the steps.

        Raises:
            Refusal: The address is outside the region, or the region is on demand and so has no MTT entries.
        """
        what = f"translate an address of {self}"
        self.require_open(what)
        if self._access & Access.ON_DEMAND:
            raise Refusal(what, "an on-demand region has no MTT entries")
        offset = check_range(what, "iova", iova, self.iova, self.iova + self.length - 1) - self.iova
        found = self._walk(offset)
        entry = (found.page, found.page_offset, found.mtt_index, found.address - self.address)
        return Walk(self.lkey, iova, found.mpt_index, offset, *entry)

    def _resolve(self, what: str, source: Buffer, access: int, iova: int | None) -> _Memory:
        process = self.context.process
        if iova is not None:
            iova = check_range(what, "iova", iova, 0, U64_MAX)
        if isinstance(source, Range) == (process.space == SUPERVISOR_SPACE):
            raise TypeError(f"cannot {what}: Python code registers buffers, and only live programs address ranges")
        zero_based = access & _ZERO_BASED
        if isinstance(source, Range):
            address = check_range(what, "address", source.address, 0, U64_MAX)
            length = check_range(what, "length", source.length, 0, U64_MAX - address)
            if iova is not None and not zero_based and (iova - address) % PAGE_SIZE:
                why = f"iova {iova:#x} and address {address:#x} are at different offsets in their pages"
                raise Refusal(what, why, "give the iova the address's low 12 bits")
            iova = 0 if zero_based else address if iova is None else iova
            # In a simulation, the pages that it takes must not depend on where malloc happened to put it.
            return _Memory(None, None, address, length, iova, 0 if self.engine.virtual_time else address % PAGE_SIZE)
        if isinstance(source, int):
            source = bytearray(check_range(what, "the size", source, 0, 1 << 40))
        pin = Pin(what, source)
        iova = 0 if zero_based else process.iovas.take(what, pin.length) if iova is None else iova
        return _Memory(source, pin, pin.address, pin.length, iova, iova % PAGE_SIZE)

    def _check(self, what: str, memory: _Memory, access: int) -> None:
        if access & _ON_DEMAND:
            self.device.require_feature(f"{what} on demand", "odp")
        if not memory.length:
            raise Refusal(what, "it is empty", "register at least one byte")
        check_range(what, "length", memory.length, 1, self.device.profile.max_mr_size, "max_mr_size")
        check_range(what, "iova", memory.iova, 0, U64_MAX - memory.length + 1)
        if memory.pin is not None and access & _WRITABLE:
            memory.pin.require_writable(what)

    def _translate(self, lease: Lease, memory: _Memory, access: int) -> int:
        if access & _ON_DEMAND:
            return 0
        pages = pages_touched(memory.page_offset, memory.length)
        lease.pin(pages, memory.address, memory.length)
        self.pd.require_open(lease.what)  # other tasks may have run during reclaim
        return lease.take(self.device.pools.mtt, pages)

    def _install(self, what: str, memory: _Memory, access: int, segment: int) -> None:
        self._memory, self._access, self._segment = memory, access, segment
        self.buffer, self._pin, self.address, self.length, self.iova, page_offset = memory
        on_demand = access & _ON_DEMAND
        kind = MRKind.ON_DEMAND if on_demand else MRKind.PINNED
        self._create(what, kind=kind, access=access, address=self.address, page_offset=page_offset, mtt_segment=segment)
        if on_demand:
            self.pd.on_demand[self.lkey] = self

    @verb("rereg_mr")
    def rereg(
        self,
        buffer: Buffer = None,
        *,
        access: int | None = None,
        pd: "ProtectionDomain | None" = None,
        iova: int | None = None,
    ) -> None:
        """Change the region's memory, access or PD, and keep its keys. What is not given stays as it is.

        A new `buffer` is held until `close`, and the old one is the caller's again. A refusal leaves the region as it
        was.

        Raises:
            BusyError: A window is bound to it.
            Refusal: Its addresses would change and no buffer was given, or `ProtectionDomain.reg_mr` would refuse.
        """
        what = f"re-register {self}"
        self.require_open(what)
        pd = self.pd if pd is None else self.sibling(what, "pd", pd, type(self.pd))
        access = self._access if access is None else check_access(what, access)
        if buffer is None and (iova is not None or (access ^ self._access) & Access.ZERO_BASED):
            raise Refusal(what, "its addresses would change, and no memory was given", "pass the buffer again")
        old = self._memory
        memory = old if buffer is None else self._resolve(what, buffer, access, iova)
        retranslates = memory is not old or (access ^ self._access) & Access.ON_DEMAND
        with contextlib.ExitStack() as undo, Lease(self.context.process, what) as translation:
            if memory is not old and memory.pin is not None:
                undo.callback(memory.pin.release)
            self._check(what, memory, access)
            segment = self._translate(translation, memory, access) if retranslates else self._segment
            self._remove(what)
            undo.pop_all()
        if retranslates:
            self._translation.release()
            self._translation = translation
        if memory is not old and old.pin is not None:
            old.pin.release()
        self.pd.on_demand.pop(self.lkey, None)
        self.pd = pd
        self._use(pd)
        self._install(what, memory, access, segment)

    def check_advice(self, what: str, address: int, length: int, write: bool) -> None:
        """:meta private:"""
        if not self.iova <= address <= address + length <= self.iova + self.length:
            raise Refusal(what, f"{length} bytes at {address:#x} are not all inside {self}", errno=errno.EFAULT)
        if write and not self._access & Access.LOCAL_WRITE:
            raise Refusal(what, f"{self} lacks LOCAL_WRITE", "prefetch it for reading", errno=errno.EPERM)

    def _destroy(self) -> None:
        super()._destroy()
        self._translation.release()
        self.pd.on_demand.pop(self.lkey, None)

    def abandon(self) -> None:
        super().abandon()
        if self._pin is not None:
            self._pin.release()
