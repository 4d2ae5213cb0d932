"""Every schedule, in order of how many departures it has.

A point is first put off for as long as it may be. That run shows the instants at which anything else happens
meanwhile, and the point is then put off until just after each of them: any other delay gives one of those orders.
"""

from collections.abc import Generator, Iterator
from typing import NamedTuple

from ..sim.explored import Kind, Point
from .schedule import Departure, Schedule

Plan = list[Departure]


class Bounds(NamedTuple):
    max_delay_ns: int
    max_steps: int

    def longest(self, point: Point) -> int:
        """0 if putting the point off can change nothing."""
        most_ns = point.most_ns if point.kind in (Kind.RANGE, Kind.FAULT) else min(point.most_ns, self.max_delay_ns)
        return most_ns if most_ns >= point.least_ns else 0


def _extensions(run: Schedule, bounds: Bounds) -> Iterator[Plan]:
    """One more departure, later than the others so that no schedule comes twice."""
    start = run.departures[-1].position + 1 if run.departures else 0
    for position, point in enumerate(run.points[start:], start):
        if delay_ns := bounds.longest(point):
            yield [*run.departures, Departure(point, delay_ns, position)]


def _shortenings(plan: Plan, run: Schedule) -> Iterator[Plan]:
    point, longest_ns, position = plan[-1]
    since = (later.time_ns - point.time_ns for later in run.points[position + 1 :])
    offsets = sorted({offset for offset in since if 0 <= offset < longest_ns - 1})
    # A range may also end in the very instant of something else. A stall past the last instant is the longest again.
    delays = (
        {*offsets, *(offset + 1 for offset in offsets)} if point.kind is Kind.RANGE else {n + 1 for n in offsets[:-1]}
    )
    return ([*plan[:-1], Departure(point, delay_ns, position)] for delay_ns in sorted(delays - {0}))


class Exhaustive:
    """Gives up as soon as the next round would not fit `budget`. Shards divide the first departures among them."""

    def __init__(self, bounds: Bounds, budget: int, shard: tuple[int, int]) -> None:
        self.depth = 0  # every schedule with up to so many departures has been run
        self.complete = False
        self._bounds, self._budget, self._shard = bounds, budget, shard

    def schedules(self, plain: Schedule) -> Iterator[Schedule]:
        """Each must have been run before the next is asked for."""
        plans = list(_extensions(plain, self._bounds))[self._shard[0] :: self._shard[1]]
        while plans:
            deeper: list[Plan] = []
            shorter: list[Plan] = []
            if not (yield from self._round(plans, deeper, shorter)) or not (yield from self._round(shorter, deeper)):
                return
            self.depth += 1
            plans = deeper
        self.complete = True

    def _round(
        self, plans: list[Plan], deeper: list[Plan], shorter: list[Plan] | None = None
    ) -> Generator[Schedule, None, bool]:
        if len(plans) > self._budget:
            return False
        self._budget -= len(plans)
        for plan in plans:
            yield (run := Schedule(plan, self._bounds.max_steps))
            if len(deeper) <= self._budget:
                deeper += _extensions(run, self._bounds)
            if shorter is not None and len(shorter) <= self._budget:
                shorter += _shortenings(plan, run)
        return True
