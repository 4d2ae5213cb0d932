"""The page allocator.

A request tries each zone against its low watermark, then against min. If it may wait, rounds of reclaim and compaction
follow: one round above order 3 or with NORETRY, else as many as gain something, and then the OOM killer.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace

from ...errors import ExhaustedError, InputError, Refusal
from ..closing import ClosesOnExit
from .buddy import Extent, LiveZone
from .gfp import GFP
from .oom import OOMTask, rank_victims
from .report import Caller, failure_report, oom_report
from .state import ZONE_NAMES, MemoryState, highest_zone, zonelist
from .watermark import Rights, ZoneVerdict, judge

COSTLY_ORDER = 3
_ROUNDS_WITHOUT_GAIN = 16
_LARGEST_SLAB_PAGES = 2  # SLUB hands anything larger to the page allocator
_ANYONE = Caller()


class PageAllocationError(ExhaustedError):
    """The host had no pages to give. `zones` has each zone's verdict at that moment."""

    order = 0
    gfp = GFP.KERNEL
    zones: tuple[ZoneVerdict, ...] = ()


class Allocation(ClosesOnExit):
    """Pages that are held until close()."""

    def __init__(self, allocator: "PageAllocator", caller: Caller) -> None:
        self._allocator, self._caller = allocator, caller
        self._extents: list[Extent] = []
        self.pages = 0

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self.pages} pages for {self._caller.name}>"

    def _add(self, extents: Iterable[Extent]) -> None:
        for extent in extents:
            self._extents.append(extent)
            self._count(extent.pages)

    def _count(self, pages: int) -> None:
        self.pages += pages
        holders = self._allocator.holders
        holders[self._caller.name] += pages
        if not holders[self._caller.name]:
            del holders[self._caller.name]

    def _shrink_to(self, pages: int) -> None:
        while self.pages > pages:
            extent = self._extents.pop()
            extent.lists.give_back(extent)
            self._count(-extent.pages)
            if self.pages < pages:
                self._add(extent.lists.take_pages(pages - self.pages))

    def close(self) -> None:
        """Give the pages back. Closing again does nothing."""
        self._shrink_to(0)


class Consumer(Allocation):
    """Something else on the host that holds single pages. `PageAllocator.add_consumer` makes one.

    After every round of reclaim it takes up to `appetite` pages, before the request that reclaimed them can.
    """

    def __init__(self, allocator: "PageAllocator", caller: Caller, gfp: GFP, appetite: int) -> None:
        super().__init__(allocator, caller)
        self.gfp, self.appetite = gfp, appetite

    def grow(self, pages: int, *, what: str = "") -> None:
        """Take all of `pages`, reclaiming if need be, or raise and take none."""
        self._caller = self._caller._replace(what=what)
        self._allocator._fill(self, 0, pages, self.gfp)

    def snatch(self, pages: int | None = None) -> int:
        """Take what the watermarks allow right now, up to `pages`, and say how much that was."""
        before = self.pages
        self._allocator._take(self, 0, self._allocator.free if pages is None else pages, self.gfp)
        return self.pages - before

    def shrink(self, pages: int) -> None:
        """Give back up to `pages` pages."""
        self._shrink_to(max(self.pages - pages, 0))

    def close(self) -> None:
        """Give back all its pages, and stop taking more."""
        super().close()
        self._allocator._consumers.pop(self, None)


class PageAllocator:
    """A host's page allocator: `host.memory`. A request that cannot be met raises `PageAllocationError`.

    `log` takes each line that the kernel logs. `sleep` and `random` serve a `Reclaim` with `seconds` or `chance`.
    """

    def __init__(
        self,
        state: MemoryState,
        *,
        log: Callable[[str], object] = lambda line: None,
        sleep: Callable[[float], object] | None = None,
        random: Callable[[], float] | None = None,
    ) -> None:
        self._start, self._log, self._sleep, self._random = state, log, sleep, random
        self._zones = [LiveZone(zone) for zone in state.zones]
        self._consumers: dict[Consumer, None] = {}
        self.page_size = state.page_size
        self.kernel = state.kernel
        self.reclaim = state.reclaim
        self.tasks = list(state.tasks)
        self.on_kill: list[Callable[[OOMTask], object]] = []
        self.before_allocation: Callable[[str, int], None] = lambda what, pages: None  # may refuse, for a fault
        self.holders: Counter[str] = Counter()  # pages, by the caller's name

    def __repr__(self) -> str:
        return f"<PageAllocator: {self.free} pages free, {self.used} handed out>"

    @property
    def state(self) -> MemoryState:
        """A snapshot of the memory as it is now."""
        zones = tuple(zone.snapshot() for zone in self._zones)
        return replace(self._start, zones=zones, reclaim=self.reclaim, tasks=tuple(self.tasks))

    @property
    def free(self) -> int:
        """The free pages of all the zones."""
        return self.state.free

    @property
    def used(self) -> int:
        """The pages that have been handed out and not given back."""
        return self.holders.total()

    def alloc_pages(
        self, order: int = 0, gfp: GFP = GFP.KERNEL, *, count: int = 1, caller: Caller = _ANYONE
    ) -> Allocation:
        """Allocate `count` blocks of 2^order pages each, or none of them. They are held until the result is closed."""
        allocation = Allocation(self, caller)
        self._fill(allocation, order, count, gfp)
        return allocation

    def kmalloc(self, size: int, gfp: GFP = GFP.KERNEL, *, caller: Caller = _ANYONE) -> Allocation:
        """Allocate `size` bytes as one block. Up to two pages come from slabs, which are taken to have room."""
        pages = self._pages(size)
        if pages <= _LARGEST_SLAB_PAGES:
            return Allocation(self, caller)
        return self.alloc_pages((pages - 1).bit_length(), gfp | GFP.COMP, caller=caller)

    def vmalloc(self, size: int, gfp: GFP = GFP.KERNEL, *, caller: Caller = _ANYONE) -> Allocation:
        """Allocate `size` bytes page by page."""
        return self.alloc_pages(0, gfp | GFP.HIGHMEM, count=self._pages(size), caller=caller)

    def kvmalloc(self, size: int, gfp: GFP = GFP.KERNEL, *, caller: Caller = _ANYONE) -> Allocation:
        """Try `kmalloc` once without logging a failure, and then `vmalloc`."""
        try:
            return self.kmalloc(size, gfp | GFP.NOWARN | GFP.NORETRY, caller=caller)
        except PageAllocationError:
            return self.vmalloc(size, gfp, caller=caller)

    def dma_buffer(
        self, size: int, gfp: GFP = GFP.KERNEL, *, direct_pages: int = 1, caller: Caller = _ANYONE
    ) -> Allocation:
        """Allocate a queue's ring: as one block if it has at most `direct_pages` pages, or else page by page."""
        pages = self._pages(size)
        if 0 < pages <= direct_pages:
            return self.alloc_pages((pages - 1).bit_length(), gfp, caller=caller)
        return self.alloc_pages(0, gfp, count=pages, caller=caller)

    def add_consumer(
        self, name: str, gfp: GFP = GFP.KERNEL, *, appetite: int = 0, pid: int = 0, node: int = 0
    ) -> Consumer:
        """Add something that competes for pages. It holds none at first."""
        consumer = Consumer(self, Caller(name, pid, node=node), gfp, appetite)
        if appetite:
            self._consumers[consumer] = None
        return consumer

    def drop_caches(self, order: int = 10) -> None:
        """Free all page cache, in blocks of `order`."""
        for zone in self._zones:
            zone.evict(zone.cache, order)

    def compact(self, order: int = 10) -> None:
        """Turn as many smaller free blocks as possible into blocks of `order`."""
        for zone in self._zones:
            zone.ordinary.compact(order, self.free)

    def out_of_memory(self, order: int = 0, gfp: GFP | None = None, *, caller: Caller = _ANYONE) -> OOMTask | None:
        """Kill the worst task, if any may be killed. Without `gfp`, as a page fault does on VM_FAULT_OOM."""
        state = self.state
        victim = next(iter(rank_victims(self.tasks, state.present + state.swap, state.kernel)), None)
        self._write(oom_report(state, order, gfp or GFP(0), caller, victim))
        if victim is not None:
            self.tasks.remove(victim)
            zone, _ = self._zonelist(gfp or GFP.HIGHUSER, caller.node)[0]
            zone.ordinary.add(victim.rss + victim.page_tables, 0)
            for callback in self.on_kill:
                callback(victim)
        return victim

    def _pages(self, size: int) -> int:
        if size < 0:
            raise InputError(f"cannot allocate {size} bytes")
        return -(-size // self.page_size)

    def _write(self, lines: Iterable[str]) -> None:
        for line in lines:
            self._log(line)

    def _zonelist(self, gfp: GFP, node: int) -> list[tuple[LiveZone, int]]:
        zones = self._start.zones
        return [
            (self._zones[index], reserve)
            for index, reserve in zonelist(zones, gfp, node)
            if GFP.THISNODE not in gfp or zones[index].node == node
        ]

    def _judge(self, zone: LiveZone, order: int, reserve: int, rights: Rights, slow_path: bool) -> ZoneVerdict:
        now = zone.snapshot()
        return judge(now, order, now.min if slow_path else now.low, reserve, rights, self.kernel)

    def _take(self, allocation: Allocation, order: int, pages: int, gfp: GFP) -> bool:
        """Add what the zones give without waiting, and say whether that was all of `pages`."""
        target = allocation.pages + pages
        zones = self._zonelist(gfp, allocation._caller.node)
        for slow_path in (False, True):
            rights = Rights.of(gfp, self.kernel, slow_path=slow_path)
            for zone, reserve in zones:
                for lists in zone.lists(rights.types):
                    while allocation.pages < target:
                        verdict = self._judge(zone, order, reserve, rights, slow_path)
                        if not verdict.passes:
                            break
                        if order:
                            extents = list(filter(None, [lists.take(order)]))
                        else:
                            extents = lists.take_pages(min(target - allocation.pages, verdict.checks[0].margin))
                        if not extents:
                            break
                        allocation._add(extents)
            if allocation.pages >= target:
                return True
        return False

    def _fill(self, allocation: Allocation, order: int, count: int, gfp: GFP) -> None:
        if not 0 <= order < 64 or count < 0:
            raise InputError(f"cannot allocate {count} blocks of order {order}")
        caller, start = allocation._caller, allocation.pages
        target = start + (count << order)
        if count:
            self._consult_faults(order, count, gfp, caller)
        rounds = fruitless = 0  # of the block that is being waited for
        effort = 0
        try:
            while True:
                before = allocation.pages
                if self._take(allocation, order, target - before, gfp):
                    return
                if allocation.pages > before:
                    rounds = 0
                if give_up := self._reason_to_give_up(order, gfp, rounds):
                    raise self._fail(order, gfp, caller, give_up)
                if fruitless >= _ROUNDS_WITHOUT_GAIN + self.reclaim.futile_rounds:
                    if not _may_kill(order, gfp) or self.out_of_memory(order, gfp, caller=caller) is None:
                        raise self._fail(order, gfp, caller, "reclaim gained nothing and no task could be killed")
                    fruitless = 0
                    continue
                gained = self._reclaim_round(allocation, order, gfp, rounds, effort)
                fruitless = 0 if gained else fruitless + 1
                effort += gained and GFP.NORETRY not in gfp and order <= COSTLY_ORDER
                rounds += 1
        except BaseException:
            allocation._shrink_to(start)
            raise

    def _consult_faults(self, order: int, count: int, gfp: GFP, caller: Caller) -> None:
        try:
            self.before_allocation(caller.what, count << order)
        except Refusal as refusal:
            error = self._fail(order, gfp, caller, refusal.why)
            error.why, error.fix, error.note = refusal.why, "", ""
            raise error from refusal

    def _reason_to_give_up(self, order: int, gfp: GFP, rounds: int) -> str:
        if all(order >= len(zone.free_blocks) for zone in self._start.zones):
            return "no block is that large"
        return retry_limit(order, gfp) if rounds or GFP.DIRECT_RECLAIM not in gfp else ""

    def _reclaim_round(self, allocation: Allocation, order: int, gfp: GFP, earlier_rounds: int, effort: int) -> bool:
        reclaim, gained = self.reclaim, 0
        if (reclaim.chance < 1 and not self._random) or (reclaim.seconds and not self._sleep):
            raise InputError(
                "a Reclaim with `chance` needs the allocator's `random`, and one with `seconds` its `sleep`"
            )
        unlucky = reclaim.chance < 1 and self._random is not None and self._random() >= reclaim.chance
        if earlier_rounds >= reclaim.futile_rounds and not unlucky:
            blocks = reclaim.blocks << effort if order else 0
            for zone, _ in self._zonelist(gfp, allocation._caller.node):
                gained += zone.evict(reclaim.pages << effort, 0)
                if self.kernel.compacts:
                    gained += zone.ordinary.compact(order, blocks)
                else:
                    gained += zone.evict(blocks << order, order)
        for consumer in self._consumers:
            if consumer is not allocation:
                consumer.snatch(consumer.appetite)
        if reclaim.seconds and self._sleep:
            self._sleep(reclaim.seconds)
        return gained > 0

    def _fail(self, order: int, gfp: GFP, caller: Caller, gave_up: str) -> PageAllocationError:
        if GFP.NOWARN not in gfp:
            self._write(failure_report(self.state, order, gfp, caller))
        rights = Rights.of(gfp, self.kernel)
        zones = self._zonelist(gfp, caller.node)
        verdicts = tuple(self._judge(zone, order, reserve, rights, True) for zone, reserve in zones)
        block = f"{(self.page_size << order) // 1024} KiB (order {order}, {gfp})"
        error = PageAllocationError(
            caller.what or f"allocate {block}",
            f"no zone of the host's memory would give {block}, and {gave_up}",
            remedy(order, gfp, verdicts),
            note=".\n  ".join(f"{verdict.zone}: {verdict.reason}" for verdict in verdicts),
        )
        error.order, error.gfp, error.zones = order, gfp, verdicts
        return error


def _may_kill(order: int, gfp: GFP) -> bool:
    spared = GFP.RETRY_MAYFAIL | GFP.THISNODE
    return order <= COSTLY_ORDER and not gfp & spared and highest_zone(gfp) >= ZONE_NAMES.index("Normal")


def retry_limit(order: int, gfp: GFP) -> str:
    """Why the kernel does not keep trying for this request. Empty if it does."""
    if GFP.DIRECT_RECLAIM not in gfp:
        return "the request cannot wait for reclaim"
    if GFP.NORETRY in gfp:
        return "__GFP_NORETRY allows only one round of reclaim"
    if order > COSTLY_ORDER and not gfp & (GFP.RETRY_MAYFAIL | GFP.NOFAIL):
        return f"a request above order {COSTLY_ORDER} gets only one round of reclaim"
    return ""


def remedy(order: int, gfp: GFP, verdicts: Iterable[ZoneVerdict]) -> str:
    if GFP.DIRECT_RECLAIM not in gfp:
        return "raise vm.min_free_kbytes, which deepens such requests' reserve, or allocate where waiting is allowed"
    if order and any(verdict.checks[0].margin > 0 for verdict in verdicts):
        return "ask for less at once (a shorter queue), let the driver use vmalloc, or compact memory or drop caches"
    return "free memory or ask for less" + (", or let the request retry" if GFP.NORETRY in gfp else "")
