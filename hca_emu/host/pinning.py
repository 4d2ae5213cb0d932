"""A process's pinned pages: RLIMIT_MEMLOCK, and the host memory under them."""

import bisect
import errno
import re
from typing import TYPE_CHECKING

from .._engine import PAGE_SIZE
from ..errors import ExhaustedError, InputError, Refusal

if TYPE_CHECKING:
    from .pages import Consumer, PageAllocator
    from .process import Process

_UNITS = "kmgt"


def parse_size(text: str) -> int | None:
    """The bytes in `4096`, `64K` or `8 MiB`. None if it is no size."""
    match = re.fullmatch(rf"(\d{{1,20}}) ?(?:([{_UNITS}])i?)?b?", text.lower())
    return int(match[1]) << (10 * (_UNITS.index(match[2]) + 1) if match[2] else 0) if match else None


def parse_memlock(limit: int | str | None) -> int | None:
    """Bytes, or text such as `64K`, `8 MiB` or `unlimited`. None stands for no limit."""
    if limit is None or (text := str(limit).strip().lower()) == "unlimited":
        return None
    if (size := parse_size(text)) is None:
        raise InputError(f"memlock must be a number of bytes, a size such as 64K or 8M, or unlimited, not {limit!r}")
    return size


class _RangeUnion:
    """How many bytes a changing set of ranges covers, overlaps counted once."""

    def __init__(self) -> None:
        self.size = 0
        self._edges = [-1]
        self._depths = [0]  # from each edge to the next

    def change(self, start: int, length: int, step: int) -> None:
        first, last = self._split(start), self._split(start + length)
        for index in range(first, last):
            was_covered = self._depths[index] > 0
            self._depths[index] += step
            self.size += ((self._depths[index] > 0) - was_covered) * (self._edges[index + 1] - self._edges[index])
        for index in (last, first):
            if self._depths[index] == self._depths[index - 1]:
                del self._edges[index], self._depths[index]

    def _split(self, address: int) -> int:
        index = bisect.bisect_left(self._edges, address)
        if self._edges[index : index + 1] != [address]:
            self._edges.insert(index, address)
            self._depths.insert(index, self._depths[index - 1])
        return index


class ResidentSet:
    """Takes from the host's page allocator as many pages as the process has pinned, overlaps counted once."""

    def __init__(self, process: "Process", allocator: "PageAllocator") -> None:
        from .pages import GFP

        self._page_size = allocator.page_size
        self._pages: Consumer = allocator.add_consumer(process.name, GFP.HIGHUSER, pid=process.pid)
        self._ranges = _RangeUnion()
        self._unplaced = 0  # bytes with no address of their own, such as a queue's ring

    def add(self, what: str, address: int | None, length: int) -> None:
        self._change(address, length, 1)
        try:
            self._pages.grow(max(-self._excess(), 0), what=what)
        except BaseException:
            self._change(address, length, -1)
            raise

    def remove(self, address: int | None, length: int) -> None:
        self._change(address, length, -1)
        self._pages.shrink(max(self._excess(), 0))

    def _change(self, address: int | None, length: int, step: int) -> None:
        if address is None:
            self._unplaced += step * length
        else:
            self._ranges.change(address, length, step)

    def _excess(self) -> int:
        return self._pages.pages + (self._ranges.size + self._unplaced) // -self._page_size


class PinnedPages:
    """One charge, until close(). Overlapping charges each count in full against the limit, as in Linux."""

    __slots__ = ("_address", "_length", "_pages", "_process", "_resident_set")

    def __init__(self, process: "Process", what: str, pages: int, address: int | None, length: int) -> None:
        self._process, self._pages, self._address, self._length = process, pages, address, length
        if process.memlock is not None:
            _check_limit(process, process.memlock, what, pages)
        allocator = process.host.page_allocator
        if allocator is not None and process.resident_set is None:
            process.resident_set = ResidentSet(process, allocator)
        self._resident_set = process.resident_set
        if self._resident_set is not None:
            self._resident_set.add(what, address, length)
        process.pinned_pages += pages

    def close(self) -> None:
        self._process.pinned_pages -= self._pages
        if self._resident_set is not None:
            self._resident_set.remove(self._address, self._length)


def _check_limit(process: "Process", limit: int, what: str, pages: int) -> None:
    needed_kib = (process.pinned_pages + pages) * PAGE_SIZE // 1024
    fix = f"raise memlock to {needed_kib}K or more (`ulimit -l {needed_kib}` on a real host), or pin less"
    if not limit:
        raise Refusal(what, f"{process} may lock no memory: its RLIMIT_MEMLOCK is 0", fix, errno=errno.EPERM)
    if process.pinned_pages + pages > limit // PAGE_SIZE:
        why = (
            f"{process} has {process.pinned_pages} pages pinned and this needs {pages} more, "
            f"but its RLIMIT_MEMLOCK of {limit} bytes allows {limit // PAGE_SIZE}"
        )
        raise ExhaustedError(what, why, fix, note="Queue rings count too, and overlapping regions each count in full")
