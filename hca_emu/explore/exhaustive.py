"""Every schedule, in order of how many deviations it has.

A point is first put off for as long as it may be. That run shows the instants at which anything else happens
meanwhile, and the point is then put off until just after each of them: any other delay gives one of those orders.
"""

import itertools
from collections.abc import Generator, Iterator
from typing import NamedTuple

from ..sim.explored import ChoiceKind, ChoicePoint
from .schedule import Deviation, Schedule

Plan = list[Deviation]
_ROOM_NS = 64  # left after an instant, so that later deviations can still come in between


class Bounds(NamedTuple):
    max_delay_ns: int
    max_steps: int

    def longest(self, point: ChoicePoint) -> int:
        """0 if putting the point off can change nothing."""
        has_own_limit = point.kind in (ChoiceKind.RANGE, ChoiceKind.FAULT)
        most_ns = point.most_ns if has_own_limit else min(point.most_ns, self.max_delay_ns)
        return most_ns if most_ns >= point.least_ns else 0


def _extensions(run: Schedule, bounds: Bounds) -> Iterator[Plan]:
    """One more deviation, later than the others so that no schedule comes twice."""
    start = run.deviations[-1].position + 1 if run.deviations else 0
    if bounds.max_delay_ns:  # It must be able to outlast the earlier ones.
        bounds = bounds._replace(max_delay_ns=bounds.max_delay_ns + _ROOM_NS * len(run.deviations))
    for position, point in enumerate(run.points[start:], start):
        if delay_ns := bounds.longest(point):
            yield [*run.deviations, Deviation(point, delay_ns, position)]


def _shortenings(plan: Plan, run: Schedule) -> Iterator[Plan]:
    point, longest_ns, position = plan[-1]
    instants = [later.time_ns for later in run.points[position + 1 :]]
    instants += (earlier.point.time_ns + earlier.delay_ns for earlier in plan[:-1])
    offsets = sorted({offset for instant in instants if 0 <= (offset := instant - point.time_ns) <= longest_ns})
    if point.kind is ChoiceKind.RANGE:  # which may also end at the same instant as something else
        delays = {*offsets, *(offset + 1 for offset in offsets)}
    else:  # The run with the longest delay has covered "after the last instant".
        delays = {offset + min(_ROOM_NS, (after - offset + 1) // 2) for offset, after in itertools.pairwise(offsets)}
    return (
        [*plan[:-1], Deviation(point, delay_ns, position)] for delay_ns in sorted(delays) if 0 < delay_ns < longest_ns
    )


class Exhaustive:
    """Gives up as soon as the next round would not fit `budget`. Shards divide the first deviations among them."""

    def __init__(self, bounds: Bounds, budget: int, shard: tuple[int, int]) -> None:
        self.depth = 0  # every schedule with up to so many deviations has been run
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
