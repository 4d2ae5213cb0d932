"""The search for a failing schedule: the plain one, then all with few deviations, then random ones (PCT)."""

import dataclasses
import itertools
import random
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ..errors import check_range
from ..errors.causes import counted
from ..sim import to_ns
from ..sim.explored import ChoiceKind
from .exhaustive import Bounds, Exhaustive
from .pct import PCTSchedule, RunStatistics
from .schedule import PLAIN_STEP_LIMIT, Schedule
from .shrink import Shrinker

_SPARE_STEPS = 50_000
_SECOND_SEARCH = 1000  # schedules to try for a failure with fewer deviations
_PROGRESS_SECONDS = 5


@dataclasses.dataclass(frozen=True)
class Settings:
    schedules: int = 1000
    seed: int = 0
    max_delay: float = 0.01  # the longest, in seconds, that a task, a timer or a packet is put off
    max_steps: int | None = None  # beyond which a run counts as hung
    shard: tuple[int, int] = (0, 1)  # this one's index, and how many share the schedules

    def __post_init__(self) -> None:
        check_range("explore", "schedules", self.schedules, 1, 1 << 62)
        check_range("explore", "seed", self.seed, 0, 2**64 - 1)
        to_ns(self.max_delay)
        if self.max_steps is not None:
            check_range("explore", "max_steps", self.max_steps, 1, 1 << 62)
        check_range("explore", "the shard's index", self.shard[0], 0, self.shard[1] - 1)


class Coverage(NamedTuple):
    """What a search tried. `str()` says it in a line.

    Attributes:
        schedules: How many were run.
        depth: Every schedule with up to this many deviations was among them.
        by_pct: How many were drawn at random, by probabilistic concurrency testing.
        exhaustive: There is no other schedule.
    """

    schedules: int
    depth: int
    by_pct: int
    exhaustive: bool

    @classmethod
    def of_shards(cls, shards: Sequence["Coverage"]) -> "Coverage":
        """Add up the coverage of the shards of one search."""
        depth = min((shard.depth for shard in shards if not shard.exhaustive), default=0)
        schedules = sum(shard.schedules - 1 for shard in shards) + 1  # each ran the plain one
        return cls(schedules, depth, sum(shard.by_pct for shard in shards), all(shard.exhaustive for shard in shards))

    def __str__(self) -> str:
        total = f"{self.schedules:,} schedule{'' if self.schedules == 1 else 's'}"
        if self.exhaustive:
            return f"{total}, exhaustively: there is no other order"
        if not self.by_pct:
            return total
        nearest = f"exhaustively up to {counted('deviation', self.depth)}, and " if self.depth else ""
        return f"{total}: {nearest}{self.by_pct:,} by PCT"


class Search:
    """`attempt` runs the test once, on a fresh fabric that follows the given schedule, and returns what it raised."""

    def __init__(self, attempt: Callable[[Schedule], BaseException | None], settings: Settings) -> None:
        self._attempt, self._settings = attempt, settings
        self.error: BaseException | None = None  # of the latest schedule that failed
        self._already_warned: set[object] = set()
        index, shards = settings.shard
        self._total = len(range(index, settings.schedules - 1, shards)) + 1
        self._done = self._by_pct = 0
        self._exhaustive: Exhaustive | None = None
        self._start: tuple[Schedule, Bounds] | None = None

    @property
    def coverage(self) -> Coverage:
        depth, complete = (self._exhaustive.depth, self._exhaustive.complete) if self._exhaustive else (0, False)
        return Coverage(self._done, depth, self._by_pct, complete and not self._by_pct)

    @property
    def discovery(self) -> str:
        """A line on how the failure was found."""
        method = "PCT" if self._by_pct else "exhaustive search"
        return f"Found at schedule {self._done:,}, by {method}.\n" if self._done > 1 else ""

    def run(self, name: str) -> Schedule | None:
        """The shrunk schedule of the first failure. A long search shows its progress on stderr, under `name`."""
        started = shown = time.monotonic()
        for schedule in self._schedules():
            self._done += 1
            if self._fails(schedule):
                return self._fewest(schedule)
            if (now := time.monotonic()) - shown >= _PROGRESS_SECONDS:
                shown, left = now, (now - started) * (self._total - self._done) / self._done
                print(f"{name}: {self._done:,} of {self._total:,} schedules, {left:.0f} s to go", file=sys.stderr)
        return None

    def _fails(self, schedule: Schedule) -> bool:
        schedule.already_warned = self._already_warned
        if (error := self._attempt(schedule)) is not None:
            self.error = error
        return error is not None

    def _fewest(self, failing: Schedule) -> Schedule:
        """Shrink, then look for a shorter failure elsewhere: shrinking can only remove deviations, not move them."""
        best = self._shrunk(failing)
        if self._start is None or len(best.deviations) <= self.coverage.depth + 1:
            return best
        plain, bounds = self._start
        nearest = Exhaustive(bounds, 10 * _SECOND_SEARCH, (0, 1))  # Here a part of a round is worth running.
        for schedule in itertools.islice(nearest.schedules(plain), _SECOND_SEARCH):
            if nearest.depth + 1 >= len(best.deviations):
                break
            if self._fails(schedule):
                return self._shrunk(schedule)
        return best

    def _shrunk(self, failing: Schedule) -> Schedule:
        return Shrinker(failing, self._fails, to_ns(self._settings.max_delay)).shrink()

    def _schedules(self) -> Iterator[Schedule]:
        settings = self._settings
        yield (plain := Schedule((), settings.max_steps or PLAIN_STEP_LIMIT))
        bounds = Bounds(to_ns(settings.max_delay), settings.max_steps or _SPARE_STEPS + 4 * len(plain.points))
        self._start = plain, bounds
        statistics = RunStatistics(bounds)
        statistics.add(plain)
        has_range = any(point.kind is ChoiceKind.RANGE for point in plain.points)
        self._exhaustive = Exhaustive(bounds, self._total // 2, settings.shard)
        for schedule in self._exhaustive.schedules(plain):
            yield schedule
            statistics.add(schedule)
            has_range = has_range or any(point.kind is ChoiceKind.RANGE for point in schedule.points)
        # The effects of a delay given as a range may reach a task at any moment, so no list of values covers it.
        if self._exhaustive.complete and not has_range:
            return
        rng = random.Random(f"{settings.seed} {settings.shard}")
        while self._done < self._total:
            self._by_pct += 1
            if statistics.overtakings and self._by_pct % 2:
                schedule = Schedule(statistics.overtakings.pop(), bounds.max_steps)
            else:
                schedule = PCTSchedule(statistics, rng)
            yield schedule
            statistics.add(schedule)
