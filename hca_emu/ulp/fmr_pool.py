"""The IB core's pool of FMRs, which trades safety for speed: a released FMR stays mapped until a flush."""

import contextlib
import errno
from collections import Counter
from collections.abc import Sequence

from .. import FMR, ExhaustedError, ProtectionDomain, Refusal
from ..host.closing import ClosesOnExit

_Mapping = tuple[tuple[int, ...], int]


class FMRPool(ClosesOnExit):
    """A pool of `size` FMRs of `max_pages` each, like `ib_fmr_pool`.

    With `cache`, mapping the same pages again shares the FMR that has them. An FMR that has used up its `max_remaps`,
    by default the device's limit, goes to the dirty list, and `dirty_watermark` of those are unmapped together.
    `close()`, or the end of a `with` block, frees them all.

    Raises:
        Refusal: `size` or `dirty_watermark` is below 1, or the device refuses an FMR. None stays allocated.
    """

    def __init__(
        self,
        pd: ProtectionDomain,
        access: int,
        *,
        size: int,
        max_pages: int,
        dirty_watermark: int,
        max_remaps: int | None = None,
        page_shift: int = 12,
        cache: bool = False,
    ) -> None:
        if size < 1 or dirty_watermark < 1:
            why = f"size is {size} and dirty_watermark {dirty_watermark}"
            raise Refusal("create an FMR pool", why, "use 1 or more")
        self._dirty_watermark = dirty_watermark
        self._cache: dict[_Mapping, FMR] | None = {} if cache else None
        self._mappings: dict[FMR, _Mapping] = {}
        self._users: Counter[FMR] = Counter()
        self._dirty: dict[FMR, None] = {}
        maps = pd.device.key_format.max_remaps if max_remaps is None else max_remaps
        with contextlib.ExitStack() as undo:
            self._free = dict.fromkeys(
                undo.enter_context(pd.alloc_fmr(access, max_pages=max_pages, max_maps=maps, page_shift=page_shift))
                for _ in range(size)
            )
            self._fmrs = undo.pop_all()

    def __repr__(self) -> str:
        return f"<FMRPool: {self.free} free, {self.in_use} in use, {self.dirty} dirty>"

    @property
    def free(self) -> int:
        """How many FMRs can be mapped now."""
        return len(self._free)

    @property
    def in_use(self) -> int:
        """How many FMRs are handed out."""
        return len(self._users)

    @property
    def dirty(self) -> int:
        """How many FMRs must be flushed before they can be mapped again."""
        return len(self._dirty)

    def map(self, pages: Sequence[int], iova: int) -> FMR:
        """Map bus pages at `iova`, like `ib_fmr_pool_map_phys`. The FMR stays the pool's: give it back with `release`.

        Raises:
            ExhaustedError: No FMR is free (EAGAIN).
            Refusal: The FMR refuses these pages.
        """
        mapping = (tuple(pages), iova)
        fmr = self._cache.get(mapping) if self._cache else None
        if fmr is None:
            if not self._free:
                why = f"of the pool's FMRs, {self.in_use} are in use and {self.dirty} wait to be flushed"
                fix = "release some, flush the pool, raise its size or lower its dirty_watermark"
                raise ExhaustedError("map an FMR", why, fix, errno=errno.EAGAIN)
            fmr = next(iter(self._free))
            fmr.map(pages, iova)
            self._forget_mapping(fmr)
            if self._cache is not None:
                self._cache[mapping], self._mappings[fmr] = fmr, mapping
        self._free.pop(fmr, None)
        self._dirty.pop(fmr, None)
        self._users[fmr] += 1
        return fmr

    def release(self, fmr: FMR) -> None:
        """Give back one mapping, like `ib_fmr_pool_unmap`.

        Its keys still reach the pages until the FMR is mapped again or flushed.

        Raises:
            Refusal: The pool has not handed this FMR out.
        """
        if fmr not in self._users:
            raise Refusal(f"release {fmr}", "this pool has not handed it out", "release each mapping once")
        self._users[fmr] -= 1
        if not self._users[fmr]:
            del self._users[fmr]
            (self._free if fmr.maps < fmr.max_maps else self._dirty)[fmr] = None
            if self.dirty >= self._dirty_watermark:
                self._unmap(list(self._dirty))

    def flush(self) -> None:
        """Invalidate the keys of every released FMR, like `ib_flush_fmr_pool`."""
        self._unmap([fmr for fmr in (*self._free, *self._dirty) if fmr.maps])

    def close(self) -> None:
        """Free every FMR, those in use included. Closing again does nothing."""
        self._fmrs.close()

    def _unmap(self, fmrs: list[FMR]) -> None:
        for fmr in fmrs:
            fmr.unmap()
            self._forget_mapping(fmr)
            self._dirty.pop(fmr, None)
            self._free[fmr] = None

    def _forget_mapping(self, fmr: FMR) -> None:
        if self._cache and fmr in self._mappings:
            del self._cache[self._mappings.pop(fmr)]
