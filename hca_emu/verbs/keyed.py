"""Entries of the protection table: the common base, windows, and the regions that kernel code uses."""

import errno
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from .._engine import PAGE_SIZE, Cause
from .._engine.enums import Access
from .._engine.raw import ffi, lib
from ..device import Lease
from ..device.node import require_room
from ..device.quirks.kernel import FMR_MAP_FUNCTION
from ..errors import BusyError, ExhaustedError, Oops, Refusal, check_range, refusal_from
from .address import SGE, RemoteAddress
from .resource import Resource

if TYPE_CHECKING:
    from .pd import ProtectionDomain

U64_MAX = 2**64 - 1
_KNOWN_ACCESS = 0xFF
_OPTIONAL_ACCESS = 0x3FF << 20  # a device may ignore these
_NEEDS_LOCAL_WRITE = int(Access.REMOTE_WRITE | Access.REMOTE_ATOMIC)


def check_access(what: str, access: int) -> int:
    access = int(check_range(what, "access", access, 0, 0xFFFF_FFFF))
    if unknown := access & ~(_KNOWN_ACCESS | _OPTIONAL_ACCESS):
        raise Refusal(what, f"access has the unknown bits {unknown:#x}", "use the flags of Access")
    if access & _NEEDS_LOCAL_WRITE and not access & lib.HCA_ACCESS_LOCAL_WRITE:
        raise Refusal(what, "REMOTE_WRITE and REMOTE_ATOMIC need LOCAL_WRITE too", "add LOCAL_WRITE to the access")
    return access


class Keyed(Resource):
    """An entry of the protection table: a region or a window, with its `lkey`, `rkey`, `iova` and `length`.

    `x[a:b]` is an SGE for part of it, and `x.remote(offset)` is for the peer.
    """

    kind = "MR"
    closing_verb = "dereg_mr"

    def __init__(self, pd: "ProtectionDomain") -> None:
        super().__init__(pd.context)
        self.pd = pd
        self.lkey = self.rkey = 0
        self.iova = self.length = 0

    def __str__(self) -> str:
        return f"{self.kind} {self.lkey:#x}"

    def _summary(self) -> str:
        return f", {self.length} bytes at {self.iova:#x}"

    def _facts(self) -> dict[str, object]:
        return {"lkey": self.lkey, "rkey": self.rkey, "iova": self.iova, "length": self.length}

    def _begin(self, what: str) -> Lease:
        self.pd.require_open(what)
        return super()._begin(what)

    def _take_keys(self, lease: Lease) -> None:
        self.lkey, self.rkey = self.device.key_format.keys(lease.take(self.device.pools.mpt))

    def _create(self, what: str, **fields: Any) -> None:
        fields.update(
            lkey=self.lkey,
            rkey=self.rkey,
            pd=self.pd.number,
            space=self.context.process.space,
            iova=self.iova,
            length=self.length,
        )
        attributes = ffi.new("struct hca_mr_attr *", fields)
        self.ref = require_room(lib.hca_mr_create(self.engine.actor, self.device.ref, attributes), what)

    def _walk(self, offset: int) -> Any:
        return lib.hca_mr_walk(self.engine.actor, self.ref, offset)

    def close(self) -> None:
        """Deregister it. Its keys stop working at once, and a request that still needs them fails.

        A registered buffer is the caller's again. Closing again does nothing.

        Raises:
            Refusal: A window is bound to it, or it is an FMR that is still mapped (EBUSY).
            DeviceError: The device was removed. The entry is freed all the same.
        """
        self.registry.auditor.deregistering(self)
        super().close()

    def __exit__(self, error_type: object = None, *rest: object) -> None:
        if error_type is None:
            self.registry.auditor.deregistering(self)
        self.close_with_users()

    def close_with_users(self) -> None:
        if self.ref and lib.hca_mr_windows(self.engine.actor, self.ref):
            for window in list(self.context.resources):
                if isinstance(window, MemoryWindow) and self in window.regions:
                    window.close_with_users()
        super().close_with_users()

    def _destroy(self) -> None:
        self._remove(f"close {self}")

    def _remove(self, what: str) -> None:
        engine, ref = self.engine, self.ref
        engine.require_own_thread()
        if ref and (code := lib.hca_mr_destroy(engine.actor, self._hand_over(), engine.why)):
            self.ref = ref
            raise refusal_from(BusyError, engine, what, code, Cause.read(engine.why))

    def __getitem__(self, part: slice) -> SGE:
        if not isinstance(part, slice) or part.step is not None:
            raise TypeError(f"take part of {self} with a plain slice, as in mr[8:16]")
        if self.closed:
            raise self.closed_error("take an SGE")
        start, stop, _ = part.indices(self.length)
        if part.stop is not None and part.stop > self.length:
            raise IndexError(f"{self} has {self.length} bytes, so it cannot be sliced up to {part.stop}")
        return SGE(self.iova + start, max(stop - start, 0), self.lkey)

    def remote(self, offset: int = 0) -> RemoteAddress:
        """Return the address and rkey with which a peer reaches the byte at `offset`."""
        if self.closed:
            raise self.closed_error("take a remote address")
        return RemoteAddress(self.iova + offset, self.rkey)

    def next_key(self) -> int:
        """Return the rkey with its low byte advanced, as `ibv_inc_rkey` does."""
        return self.rkey & ~0xFF | self.rkey + 1 & 0xFF


class MemoryWindow(Keyed):
    """Grants remote access to part of a region. `ProtectionDomain.alloc_mw` makes one.

    Bind it with `QueuePair.post_bind`. Its `rkey`, `iova` and `length` are those of the last bind that was posted.
    """

    kind = "MW"
    closing_verb = "dealloc_mw"

    def __init__(self, pd: "ProtectionDomain", window_type: int) -> None:
        super().__init__(pd)
        what = "allocate a memory window"
        self.regions: weakref.WeakSet[Keyed] = weakref.WeakSet()  # those that post_bind has named
        with self._begin(what) as lease:
            self.device.require_feature(what, "max_mw")
            self.type = check_range(what, "type", window_type, 1, 2)
            lease.take(self.device.pools.mw)
            self._take_keys(lease)
            self.lkey = self.rkey
            self._create(what, kind=lib.HCA_MR_WINDOW_1 if self.type == 1 else lib.HCA_MR_WINDOW_2)
        self._publish(pd)


class BusRegion(Keyed):
    """The DMA MR, which covers every open mapping of `Host.dma_map`. `ProtectionDomain.get_dma_mr` makes one.

    Its addresses are bus addresses, as in `mr[m.address : m.address + m.length]`. An access outside the open mappings
    fails.
    """

    kind = "DMA MR"

    def __init__(self, pd: "ProtectionDomain", access: int) -> None:
        super().__init__(pd)
        what = "get the DMA MR"
        self.length = U64_MAX
        with self._begin(what) as lease:
            self.access = Access(check_access(what, access))
            self._take_keys(lease)
            self._create(what, kind=lib.HCA_MR_BUS, access=self.access & ~Access.ON_DEMAND)
        self._publish(pd)


class _PageListRegion(Keyed):
    def _allocate(self, what: str, limit: str, max_pages: int, page_shift: int, **fields: int) -> None:
        device = self.device
        with self._begin(what) as lease:
            device.require_feature(what, limit)
            self.max_pages = check_range(what, "max_pages", max_pages, 1, getattr(device.profile, limit), limit)
            self.page_size = 1 << check_range(what, "page_shift", page_shift, 12, 31)
            self._take_keys(lease)
            self._take_entries(lease, page_shift=page_shift, **fields)
        self._publish(self.pd)

    def _take_entries(self, lease: Lease, **fields: int) -> None:
        self._create(lease.what, mtt_segment=lease.take(self.device.pools.mtt, self.max_pages), **fields)

    def _set_pages(self, what: str, pages: Sequence[int]) -> None:
        self.require_open(what)
        check_range(what, "the number of pages", len(pages), 1, self.max_pages)
        addresses = [check_range(what, "a page's address", page, 0, U64_MAX) for page in pages]
        require_room(lib.hca_mr_set_pages(self.engine.actor, self.ref, addresses, len(addresses)), what)


class FastRegion(_PageListRegion):
    """A region that a work request makes valid. `ProtectionDomain.alloc_mr` makes one.

    Call `map_pages` and then `QueuePair.post_reg_mr`. Invalidate the region before it is registered again.
    """

    kind = "fast-registration MR"

    def __init__(self, pd: "ProtectionDomain", max_pages: int) -> None:
        super().__init__(pd)
        self._allocate("allocate a fast-registration MR", "max_fast_reg_pages", max_pages, 12, kind=lib.HCA_MR_FAST)

    def map_pages(self, pages: Sequence[int], *, iova: int | None = None, length: int | None = None) -> None:
        """Load the pages for the next `QueuePair.post_reg_mr`. Keep them mapped while the region is valid.

        Args:
            pages: Up to `max_pages` bus addresses, such as `DMAMapping.pages`.
            iova: The region's address, by default that of the first page. Its offset in a page is where the region
                starts in the first.
            length: The region's size, by default up to the end of the last page.
        """
        what = f"map pages into {self}"
        start = check_range(what, "iova", sum(pages[:1]) if iova is None else iova, 0, U64_MAX)
        room = max(len(pages) * PAGE_SIZE - start % PAGE_SIZE, 0)
        size = check_range(what, "length", room if length is None else length, 0, room)
        self._set_pages(what, pages)
        self.iova, self.length = start, size


class FMR(_PageListRegion):
    """A fast memory region, which the driver remaps without a work request. `ProtectionDomain.alloc_fmr` makes one."""

    kind = "FMR"

    def __init__(self, pd: "ProtectionDomain", access: int, max_pages: int, max_maps: int, page_shift: int) -> None:
        super().__init__(pd)
        what = "allocate an FMR"
        self.access = Access(check_access(what, access))
        self.max_maps = check_range(what, "max_maps", max_maps, 1, self.device.key_format.max_remaps, "max_map_per_fmr")
        self.maps = 0
        self._allocate(what, "max_fmr_pages", max_pages, page_shift, kind=lib.HCA_MR_FMR, access=self.access)

    def _take_entries(self, lease: Lease, **fields: int) -> None:
        try:
            super()._take_entries(lease, **fields)
        except ExhaustedError as error:
            profile = self.device.profile
            if not (profile.fmr_alloc_loses_errors and profile.mem_free):
                raise
            if recorder := self.registry.trace.recorder:
                recorder.note(self.device, f"The driver loses an error and returns an FMR with no MTT: {error.why}")
            lease.release()

    def map(self, pages: Sequence[int], iova: int) -> None:
        """Point the region at the bus addresses `pages`, under new keys. Keep the pages mapped until `unmap`.

        Raises:
            Refusal: `iova` is not page-aligned, there are more than `max_pages` pages, or it has been mapped `max_maps`
                times since the last `unmap`.
            Oops: The profile has `fmr_alloc_loses_errors`, and this FMR got no MTT entries.
        """
        what = f"map {self}"
        if not (self.ref or self.closed):
            raise Oops(FMR_MAP_FUNCTION, "a pointer to MTT entries that was never set")
        iova = check_range(what, "iova", iova, 0, U64_MAX - len(pages) * self.page_size)
        if iova % self.page_size:
            raise Refusal(what, f"iova {iova:#x} is not a multiple of the page size, {self.page_size}", "align it")
        if self.maps == self.max_maps:
            raise Refusal(what, f"it has been mapped max_maps = {self.max_maps} times", "unmap it first")
        self._set_pages(what, pages)
        self.maps += 1
        self.lkey, self.rkey = self.device.key_format.remapped(self.lkey)
        self.iova, self.length = iova, len(pages) * self.page_size
        lib.hca_mr_map(self.engine.actor, self.ref, self.lkey, self.rkey, self.iova, self.length)

    def unmap(self) -> None:
        """Invalidate the keys, and reset the count of maps. A mapped FMR cannot be closed."""
        if self.closed:
            raise self.closed_error("unmap an FMR")
        if self.ref:
            lib.hca_mr_unmap(self.engine.actor, self.ref)
        self.maps = 0

    def _require_unused(self, what: str) -> None:
        if self.maps:
            raise Refusal(what, "it is still mapped", "unmap it first", errno=errno.EBUSY)
