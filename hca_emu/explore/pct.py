"""Probabilistic concurrency testing (Burckhardt and others, 2010), adapted to a clock.

Tasks get random priorities, and the highest that is ready goes first. At a few random change points the one who is
running drops to the lowest priority, which with a clock means that it is put off for a while. A bug that needs d
events in a certain order is then hit with a chance that depends on d, and not on how many orders there are.
"""

import math
import random
from collections import Counter

from ..sim.explored import ChoiceKind, ChoicePoint
from .exhaustive import Bounds, Plan
from .schedule import Deviation, Schedule

Site = tuple[str, str]  # who and what

_CHANGE_POINTS = (0, 1, 1, 2, 2, 3, 4, 6)
_MAX_DEVIATIONS = 200  # after which a run goes on plainly, so that a hang is seen
_MAX_INSTANTS = 1000
_HEAD_START_NS = 1_000_000  # how long before a task runs a range may be made to end, since its effects take time
_ANYONE = ""


class RunStatistics:
    """What earlier runs have shown of where a deviation can matter."""

    def __init__(self, bounds: Bounds) -> None:
        self.bounds = bounds
        self.sites: dict[Site, int] = {}  # the most often that each came in one run
        self.faults: dict[str, int] = {}
        self.instants: dict[int, None] = {}  # at which tasks did something
        self.overtakings: list[Plan] = []  # each lets a task be overtaken in a way that has not been tried
        self._close_pairs: set[tuple[str, ...]] = set()

    def add(self, run: Schedule) -> None:
        sites: Counter[Site] = Counter()
        for point in run.points:
            if point.kind is ChoiceKind.FAULT:
                self.faults[point.who] = max(self.faults.get(point.who, 0), point.nth)
            elif point.kind is not ChoiceKind.RANGE and self.bounds.longest(point):
                sites[point.who, point.what] += 1
            if point.kind is ChoiceKind.TASK and len(self.instants) < _MAX_INSTANTS and not run.deviations:
                self.instants[point.time_ns] = None
        for site, count in sites.items():
            self.sites[site] = max(self.sites.get(site, 0), count)
        self._plan_overtakings(run)

    def _plan_overtakings(self, run: Schedule) -> None:
        """Plan to swap two tasks that ran close together only after a deviation, which chance would seldom repeat."""
        latest = other = None  # the next point of any task or timer, and the next of another than that
        for position in reversed(range(len(run.points))):
            if (point := run.points[position]).kind not in (ChoiceKind.TASK, ChoiceKind.TIMER):
                continue
            if latest is not None and latest.who != point.who:
                other = latest
            latest = point
            if (
                point.kind is ChoiceKind.TIMER
                or other is None
                or other.time_ns - point.time_ns >= self.bounds.max_delay_ns
            ):
                continue
            if (pair := (point.who, point.what, other.who, other.what)) not in self._close_pairs:
                self._close_pairs.add(pair)
                before = [deviation for deviation in run.deviations if deviation.position < position]
                if before:
                    self.overtakings.append([*before, Deviation(point, self.bounds.max_delay_ns, position)])


class PCTSchedule(Schedule):
    def __init__(self, statistics: RunStatistics, rng: random.Random) -> None:
        super().__init__((), statistics.bounds.max_steps)
        self._statistics, self._rng = statistics, rng
        self._priorities: dict[str, float] | None = {} if rng.random() < 0.5 else None
        self._redraw_chance = rng.choice((0, 0, 0.3, 1))
        self._seen: Counter[Site] = Counter()
        self._changes = self._draw_change_points()
        self._faults = {
            (fault, self._draw_nth(count))
            for fault, count in statistics.faults.items()
            for _ in range(rng.choice((0, 1, 1, 1, 2)))
        }

    def _draw_change_points(self) -> set[tuple[Site, int]]:
        """Half the time all sites count alike, so that a busy loop does not crowd out a line that runs once."""
        rng, sites = self._rng, self._statistics.sites
        if not sites:
            return set()
        weights = list(sites.values()) if rng.random() < 0.5 else None
        chosen = rng.choices(list(sites), weights, k=rng.choice(_CHANGE_POINTS))
        # Tasks that run the same code race at the same line, so some change points hold for whoever gets there.
        return {
            ((who if rng.random() < 0.7 else _ANYONE, what), self._draw_nth(sites[who, what])) for who, what in chosen
        }

    def _draw_nth(self, most: int) -> int:
        """`most` comes from the longest run so far, and most runs are shorter."""
        rng = self._rng
        return rng.randint(1, most) if rng.random() < 0.5 else int((most + 1) ** rng.random())

    def _draw_scale(self, least_ns: int, most_ns: int) -> int:
        return round(math.exp(self._rng.uniform(math.log(least_ns), math.log(most_ns))))

    def decide(self, point: ChoicePoint) -> int:
        longest_ns = self._statistics.bounds.longest(point)
        if not longest_ns or len(self.deviations) >= _MAX_DEVIATIONS:
            return 0
        if point.kind is ChoiceKind.FAULT:
            return (point.who, point.nth) in self._faults
        if point.kind is ChoiceKind.RANGE:
            chance = 0.8 if point.nth == 1 else self._redraw_chance
            return self._draw_from_range(point) if self._rng.random() < chance else 0
        site = point.who, point.what
        self._seen[site] = nth = self._seen[site] + 1
        if (site, nth) in self._changes or ((_ANYONE, point.what), nth) in self._changes:
            return self._demote(point, longest_ns)
        if self._priorities is None or not point.rivals:
            return 0
        # A nanosecond for each that outranks it lines the ready tasks up by priority.
        return sum(self._priority(rival) > self._priority(point.who) for rival in point.rivals)

    def _priority(self, task: str) -> float:
        assert self._priorities is not None
        if task not in self._priorities:
            self._priorities[task] = self._rng.random()
        return self._priorities[task]

    def _demote(self, point: ChoicePoint, longest_ns: int) -> int:
        if self._priorities is not None:
            self._priorities[point.who] = -len(self.points)
        draw = self._rng.random()
        if draw < 0.6:
            return longest_ns if draw < 0.5 else point.least_ns
        return self._draw_scale(min(max(point.least_ns, 100), longest_ns), longest_ns)

    def _draw_from_range(self, point: ChoicePoint) -> int:
        """Even chances would all but never end a long delay while a task is at work, so some draws aim for that."""
        rng = self._rng
        draw = rng.random()
        if draw < 0.4:
            offsets = [instant - point.time_ns for instant in self._statistics.instants]
            if inside := [offset for offset in offsets if 0 < offset <= point.most_ns]:
                return max(1, rng.choice(inside) - rng.choice((0, self._draw_scale(1, _HEAD_START_NS))))
        if draw < 0.6:
            return point.most_ns if rng.random() < 0.3 else self._draw_scale(1, point.most_ns)
        return rng.randint(0, point.most_ns)
