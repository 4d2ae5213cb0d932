"""A host's memory at one instant. Every amount is in pages."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ...errors import InputError
from ..pinning import parse_size
from .gfp import GFP
from .kernel import KernelRelease
from .oom import OOMTask

ZONE_NAMES = ("DMA", "DMA32", "Normal", "HighMem", "Movable")
ORDERS = 11
_RESERVE_RATIO = 256


@dataclass(frozen=True)
class Zone:
    """One zone of a NUMA node's memory. Amounts are in pages, and `min`, `low` and `high` are its watermarks.

    Attributes:
        free_blocks: How many blocks of each order are free.
        lowmem_reserve: The array as Mem-Info prints it.
        cache: The page cache, which reclaim can free.
        drift: By how much the zone's free counter exceeds its lists.
        block_types: For each order, the letters of the migrate types that have a free block.
        boost: The part of the watermarks that is temporary.
    """

    name: str
    free_blocks: tuple[int, ...]
    min: int
    low: int
    high: int
    lowmem_reserve: tuple[int, ...] = (0, 0, 0, 0)
    node: int = 0
    present: int = 0
    cache: int = 0
    drift: int = 0
    block_types: tuple[str, ...] = ()
    highatomic: int = 0
    free_cma: int = 0
    boost: int = 0

    def __post_init__(self) -> None:
        if self.name not in ZONE_NAMES:
            raise InputError(f"a zone's name is one of {', '.join(ZONE_NAMES)}, not {self.name!r}")
        if min(self.min, self.low, self.high, self.cache, *self.free_blocks) < 0:
            raise InputError(f"{self} has a negative number of pages")

    def __str__(self) -> str:
        return f"Node {self.node} {self.name}"

    @property
    def listed(self) -> int:
        """The pages on its free lists."""
        return sum(count << order for order, count in enumerate(self.free_blocks))

    @property
    def free(self) -> int:
        """The free pages by the zone's counter."""
        return self.listed + self.drift

    @property
    def rank(self) -> int:
        """Its position among the kinds of zone, from 0 for DMA."""
        return ZONE_NAMES.index(self.name)

    @property
    def reserves(self) -> list[int]:
        """The pages that it keeps from requests that could use one populated zone above it, two, and so on.

        Positions in the printed array depend on the kernel's build. Each populated zone raises the value, so these are
        its distinct nonzero values.
        """
        return [pages for pages in dict.fromkeys(self.lowmem_reserve) if pages]

    def types(self, order: int) -> str:
        """Return the letters of the migrate types that have a free block of this order, if they are known."""
        return self.block_types[order] if order < len(self.block_types) else ""


def highest_zone(gfp: GFP) -> int:
    if GFP.DMA in gfp:
        return ZONE_NAMES.index("DMA")
    if GFP.DMA32 in gfp:
        return ZONE_NAMES.index("DMA32")
    if GFP.HIGHMEM in gfp:
        return ZONE_NAMES.index("Movable" if GFP.MOVABLE in gfp else "HighMem")
    return ZONE_NAMES.index("Normal")


def zonelist(zones: Sequence[Zone], gfp: GFP, node: int = 0) -> list[tuple[int, int]]:
    """The zones that a request from `node` tries, in order: each one's index and its lowmem reserve."""
    # On a machine that has no such low zone, the flag asks for the lowest that there is.
    highest = max(highest_zone(gfp), min((zone.rank for zone in zones), default=0))
    usable = [(index, zone) for index, zone in enumerate(zones) if zone.rank <= highest]
    usable.sort(key=lambda entry: (entry[1].node != node, entry[1].node, -entry[1].rank))
    tried, above = [], 0
    for position, (index, zone) in enumerate(usable):
        above = above + 1 if position and usable[position - 1][1].node == zone.node else 0
        tried.append((index, [0, *zone.reserves][: above + 1][-1]))
    return tried


@dataclass(frozen=True)
class Reclaim:
    """What a round of direct reclaim and compaction gains in each zone. No dump says, so it is an input.

    A request that keeps retrying doubles `pages` and `blocks` each round, as the kernel raises its priority.
    """

    pages: int = 32  # freed from the page cache, one by one
    blocks: int = 1  # of the requested order, put together
    futile_rounds: int = 0  # so many of each request's first rounds gain nothing
    chance: float = 1.0  # that any later round gains something
    seconds: float = 0.0  # that a round sleeps, which lets other tasks take what it freed

    def __post_init__(self) -> None:
        if min(self.pages, self.blocks, self.futile_rounds, self.seconds) < 0 or not 0 <= self.chance <= 1:
            raise InputError(f"{self} needs amounts of 0 or more, and a chance between 0 and 1")


@dataclass(frozen=True)
class MemoryState:
    """A host's memory at one instant: its zones, its kernel and its tasks. Amounts are in pages."""

    zones: tuple[Zone, ...]
    kernel: KernelRelease = KernelRelease(6, 12)  # noqa: RUF009
    reclaim: Reclaim = Reclaim()
    tasks: tuple[OOMTask, ...] = ()
    swap: int = 0
    page_size: int = 4096

    def __post_init__(self) -> None:
        if not self.zones:
            raise InputError("a memory state needs at least one zone")

    @classmethod
    def fresh(
        cls,
        size: int,
        *,
        nodes: int = 1,
        kernel: str | KernelRelease = "6.12",
        min_free_kbytes: int | None = None,
        cache: float = 0.0,
    ) -> "MemoryState":
        """An x86-64 host of `size` bytes, unfragmented, with the share `cache` of each zone holding page cache."""
        per_node = size // 4096 // max(nodes, 1)
        if nodes < 1 or per_node < 256 or not 0 <= cache <= 1:
            raise InputError("a host needs 1 MiB or more on each of 1 or more nodes, and `cache` between 0 and 1")
        dma, below_4g = min(per_node, 1 << 12), min(per_node, 1 << 20)
        layout = [(dma, below_4g - dma, per_node - below_4g), *[(0, 0, per_node)] * (nodes - 1)]
        zones = []
        for node, sizes in enumerate(layout):
            for rank, pages in enumerate(sizes):
                if pages:
                    cached = int(pages * cache)
                    reserve = tuple(sum(sizes[rank + 1 : top + 1]) // _RESERVE_RATIO for top in range(4))
                    blocks = largest_blocks(pages - cached, ORDERS)
                    zones.append(Zone(ZONE_NAMES[rank], blocks, 0, 0, 0, reserve, node, pages, cached))
        state = cls(tuple(zones), KernelRelease.parse(kernel))
        if min_free_kbytes is None:
            min_free_kbytes = min(max(math.isqrt(16 * size // 1024), 128), 262144 if state.kernel >= (5, 7) else 65536)
        return state.with_min_free_kbytes(min_free_kbytes)

    @classmethod
    def from_log(cls, path: str | os.PathLike[str], dump: int | None = None) -> "MemoryState":
        """The state in a kernel log's first whole Mem-Info, or in the dump with that index."""
        from ..dumps import memory_state, read_log

        return memory_state(read_log(path), dump)

    @classmethod
    def of(cls, source: "MemoryState | int | str | os.PathLike[str]") -> "MemoryState":
        """A state as it is, a fresh host of so many bytes or of `16G`, or the state in a kernel log's file."""
        if isinstance(source, MemoryState):
            return source
        if isinstance(source, str) and (size := parse_size(source)) is not None:
            return cls.fresh(size)
        if isinstance(source, str | os.PathLike):
            return cls.from_log(source)
        return cls.fresh(source)

    @property
    def present(self) -> int:
        """The pages of all the zones."""
        return sum(zone.present for zone in self.zones)

    @property
    def free(self) -> int:
        """The free pages of all the zones."""
        return sum(zone.free for zone in self.zones)

    def with_min_free_kbytes(self, kbytes: int) -> "MemoryState":
        """The same lists under the watermarks that this value of vm.min_free_kbytes gives."""
        zones = []
        for zone in self.zones:
            mark = kbytes * 1024 // self.page_size * zone.present // max(self.present, 1)
            if self.kernel >= (4, 6):
                gap = max(mark // 4, zone.present // 1000)
                low, high = mark + gap, mark + 2 * gap
            else:
                low, high = mark + mark // 4, mark + mark // 2
            zones.append(replace(zone, min=mark, low=low, high=high, boost=0))
        return replace(self, zones=tuple(zones))


def largest_blocks(pages: int, orders: int) -> tuple[int, ...]:
    """`pages` as counts of blocks, as large as `orders` orders allow."""
    return (*(pages >> order & 1 for order in range(orders - 1)), pages >> orders - 1)
