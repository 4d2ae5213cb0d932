"""The watermark rule: whether one zone may serve a request. The allocator and `diagnose` both ask here.

Every kernel first wants the zone to stay above a watermark plus its lowmem reserve. Before Linux 4.4 a request for
a larger block then had to pass again for each smaller order, with those blocks left out and the watermark halved, so
it could be refused while blocks of its size were free. Since then one free block of a usable migrate type will do.
"""

from dataclasses import dataclass
from typing import NamedTuple

from .gfp import GFP
from .kernel import KernelRelease
from .state import Zone

ORDINARY_TYPES = "UMER"


class Check(NamedTuple):
    """One comparison of the watermark rule: `pages` must exceed `threshold`. Blocks below `from_order` do not count."""

    from_order: int
    pages: int
    threshold: int

    @property
    def margin(self) -> int:
        """By how many pages it exceeds the threshold. The check passes if this is positive."""
        return self.pages - self.threshold


class Rights(NamedTuple):
    """How far a request may reach into the reserves."""

    high: bool = False  # half off the watermark
    harder: bool = False  # a quarter off what remains
    counts_highatomic: bool = False
    types: str = ORDINARY_TYPES
    ignores_watermarks: bool = False

    @classmethod
    def of(cls, gfp: GFP, kernel: KernelRelease, *, slow_path: bool = True) -> "Rights":
        types = f"{ORDINARY_TYPES}C" if GFP.MOVABLE in gfp else ORDINARY_TYPES
        if not slow_path:
            return cls(types=types)
        high, may_dip = GFP.HIGH in gfp, GFP.NOMEMALLOC not in gfp
        hurried = GFP.DIRECT_RECLAIM not in gfp and may_dip
        harder = hurried and (high or not kernel.has_highatomic)
        counts_highatomic = high or hurried if kernel >= (6, 3) else harder
        return cls(high, harder, counts_highatomic, f"{types}H" if harder else types, GFP.MEMALLOC in gfp and may_dip)


@dataclass(frozen=True)
class ZoneVerdict:
    """Whether one zone may serve a request, and why.

    Attributes:
        watermark: The watermark after the request's discounts.
        checks: The comparisons, up to the first that fails.
        blocks: The free blocks that are large enough.
        usable_blocks: Those of them whose migrate type the request may take.
    """

    zone: Zone
    order: int
    watermark: int
    reserve: int
    checks: tuple[Check, ...]
    blocks: int
    usable_blocks: int

    @property
    def passes(self) -> bool:
        """Whether the zone may serve the request."""
        return self.checks[-1].margin > 0 and self.usable_blocks > 0

    @property
    def cause(self) -> str | None:
        """Why it may not: `watermark`, `lowmem_reserve`, `no_block`, `order_watermark` or `migrate_type`. Or None."""
        if self.checks[0].margin <= 0:
            return "lowmem_reserve" if self.checks[0].pages > self.watermark else "watermark"
        if not self.blocks:
            return "no_block"
        if self.checks[-1].margin <= 0:
            return "order_watermark"
        return None if self.usable_blocks else "migrate_type"

    @property
    def reason(self) -> str:
        """The verdict in words, with its numbers."""
        first, last = self.checks[0], self.checks[-1]
        needed = f"{first.threshold} (watermark {self.watermark} + lowmem_reserve {self.reserve})"
        large = f"{self.blocks} free block{'' if self.blocks == 1 else 's'} of order {self.order} or more"
        match self.cause:
            case "watermark" | "lowmem_reserve":
                return f"{first.pages} usable free pages are not above {needed}"
            case "no_block":
                return f"no free block of order {self.order} or more among its {self.zone.listed} free pages"
            case "order_watermark":
                return (
                    f"without blocks below order {last.from_order}, {last.pages} free pages are not above "
                    f"{last.threshold}, the watermark at that order; it has {large}"
                )
            case "migrate_type":
                letters = "".join(self.zone.block_types[self.order :])
                kinds = [name for letter, name in _RESTRICTED_TYPES.items() if letter in letters]
                return f"it has {large}, all {' or '.join(kinds)}"
        enough = f"{first.pages} usable free pages are {first.margin} above {needed}"
        return f"{enough}; it has {large}" if self.order else enough


_RESTRICTED_TYPES = {
    "H": "kept for atomic requests (H)",
    "C": "kept for movable pages (C)",
    "I": "isolated (I)",
}


def judge(zone: Zone, order: int, mark: int, reserve: int, rights: Rights, kernel: KernelRelease) -> ZoneVerdict:
    pages = zone.free - ((1 << order) + 1 if kernel.off_by_two else (1 << order) - 1)
    if rights.high and not order:
        mark -= zone.boost
    if rights.high:
        mark -= mark // 2
    if rights.harder:
        mark -= mark // 4
    unusable = (0 if rights.counts_highatomic else zone.highatomic) + (0 if "C" in rights.types else zone.free_cma)
    if rights.ignores_watermarks:
        mark = reserve = unusable = 0
    checks = [Check(0, pages - unusable, mark + reserve)]
    if not kernel.has_highatomic:
        for smaller, count in enumerate(zone.free_blocks[:order]):
            if checks[-1].margin <= 0:
                break
            pages -= count << smaller
            checks.append(Check(smaller + 1, pages, mark >> smaller + 1))
    large = list(enumerate(zone.free_blocks))[order:]
    usable = sum(count for size, count in large if set(zone.types(size) or "U") & set(rights.types))
    return ZoneVerdict(zone, order, mark, reserve, tuple(checks), sum(zone.free_blocks[order:]), usable)
