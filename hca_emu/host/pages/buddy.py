"""Free lists held as counts.

A free block has no address until it is split. Its pieces then get addresses in a range of their own, find their
buddies there, and become a bare count again once all are back. So giving back what was taken, in any order, restores
the counts exactly, and blocks that were apart to begin with never merge.
"""

import itertools
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from .state import Zone, largest_blocks
from .watermark import ORDINARY_TYPES


class Extent(NamedTuple):
    """`number` whole blocks, or with an `address`, one piece of a block that had `root_order`."""

    lists: "FreeLists"
    order: int
    number: int = 1
    address: int | None = None
    root_order: int = 0

    @property
    def pages(self) -> int:
        return self.number << self.order


class FreeLists:
    def __init__(self, counts: Iterable[int]) -> None:
        self._whole = list(counts)
        self._pieces: list[dict[int, int]] = [{} for _ in self._whole]  # address to root order
        self._roots = itertools.count()

    @property
    def counts(self) -> list[int]:
        return [whole + len(pieces) for whole, pieces in zip(self._whole, self._pieces, strict=True)]

    def take(self, order: int) -> Extent | None:
        """Split the smallest block that is large enough."""
        found = next((size for size, count in enumerate(self.counts) if count and size >= order), None)
        if found is None:
            return None
        if self._pieces[found]:
            address, root_order = self._pieces[found].popitem()
        else:
            self._whole[found] -= 1
            address, root_order = next(self._roots) << len(self._whole), found
        for size in range(order, found):
            self._pieces[size][address + (1 << size)] = root_order
        return Extent(self, order, 1, address, root_order)

    def take_pages(self, pages: int) -> list[Extent]:
        """What so many requests for one page would take, in a few steps. Fewer if the lists run out."""
        taken = []
        while pages and (smallest := next((size for size, count in enumerate(self.counts) if count), None)) is not None:
            if number := min(self._whole[smallest], pages >> smallest):
                self._whole[smallest] -= number
                extent: Extent | None = Extent(self, smallest, number)
            else:
                extent = self.take(min(smallest, pages.bit_length() - 1))
            assert extent is not None
            taken.append(extent)
            pages -= extent.pages
        return taken

    def give_back(self, extent: Extent) -> None:
        _, order, number, address, root_order = extent
        if address is not None:
            while order < root_order and self._pieces[order].pop(address ^ 1 << order, None) is not None:
                address &= ~(1 << order)
                order += 1
            if order < root_order:
                self._pieces[order][address] = root_order
                return
        self._whole[order] += number

    def add(self, pages: int, order: int) -> None:
        """Pages that come free elsewhere, in blocks no larger than `order`."""
        for size, count in enumerate(largest_blocks(pages, min(order + 1, len(self._whole)))):
            self._whole[size] += count

    def compact(self, order: int, blocks: int) -> int:
        """Make up to `blocks` blocks of `order` out of smaller ones, and say how many."""
        blocks = min(blocks, sum(count << size for size, count in enumerate(self._whole[:order])) >> order)
        wanted = blocks << order
        for size in range(order if blocks else 0):
            number = min(self._whole[size], -(-max(wanted, 0) >> size))
            self._whole[size] -= number
            wanted -= number << size
        self.add((blocks << order) - wanted, order)
        return blocks


class LiveZone:
    """A zone that changes. An order whose blocks are all of a restricted migrate type is kept in that type's lists."""

    def __init__(self, start: Zone) -> None:
        self._start = start
        self.cache = start.cache
        kinds = [start.types(order) for order in range(len(start.free_blocks))]
        kinds = ["U" if not letters or set(letters) & set(ORDINARY_TYPES) else letters[0] for letters in kinds]
        self._lists = {
            kind: FreeLists(count if kind == own else 0 for count, own in zip(start.free_blocks, kinds, strict=True))
            for kind in dict.fromkeys(["U", *kinds])
        }
        self.ordinary = self._lists["U"]

    def lists(self, types: str) -> list[FreeLists]:
        return [lists for kind, lists in self._lists.items() if kind in types]

    def evict(self, pages: int, order: int) -> int:
        """Free page cache in blocks of `order`, and say how much."""
        pages = min(pages, self.cache)
        self.cache -= pages
        self.ordinary.add(pages, order)
        return pages

    def snapshot(self) -> Zone:
        start = self._start
        by_order = list(zip(*(lists.counts for lists in self._lists.values()), strict=True))
        free_blocks = tuple(map(sum, by_order))
        types = start.block_types
        if types and free_blocks != start.free_blocks:
            types = tuple(self._letters(order, counts) for order, counts in enumerate(by_order))
        return replace(start, free_blocks=free_blocks, block_types=types, cache=self.cache)

    def _letters(self, order: int, counts: tuple[int, ...]) -> str:
        letters = "".join(kind for kind, count in zip(self._lists, counts, strict=True) if count)
        original = self._start.types(order)
        return original if letters == "U" and set(original) & set(ORDINARY_TYPES) else letters
