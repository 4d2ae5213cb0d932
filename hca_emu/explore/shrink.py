"""From a failing schedule to one with as few deviations as still fail, each as short and round as may be."""

import bisect
from collections.abc import Callable

from ..sim.explored import ChoiceKind
from .schedule import Deviation, Schedule

_MAX_RUNS = 500
_ROUND = [digit * 10**power for power in range(19) for digit in (1, 2, 5)]
_TWO_DIGITS = [*range(1, 10), *(digits * 10**power for power in range(17) for digits in range(10, 100))]


class Shrinker:
    """`fails` runs a schedule. Any failure will do: the aim is the shortest way to break the test."""

    def __init__(self, failing: Schedule, fails: Callable[[Schedule], bool], max_delay_ns: int) -> None:
        self._max_delay_ns = max_delay_ns
        self.best = failing
        self._fails = fails
        self._tried: set[object] = set()

    def shrink(self) -> Schedule:
        self._remove()
        while self._merge():
            self._remove()
        for index in range(len(self.best.deviations)):
            self._shorten(index)
        self._remove()
        return self.best

    def _attempt(self, plan: list[Deviation]) -> bool:
        key = tuple((point.who, point.nth, delay_ns) for point, delay_ns, _ in plan)
        if not plan or key in self._tried or len(self._tried) >= _MAX_RUNS:
            return False
        self._tried.add(key)
        if not self._fails(run := Schedule(plan, self.best.max_steps)):
            return False
        self.best = run
        return True

    def _remove(self) -> None:
        """Drop halves, then quarters and so on, until no single deviation can go."""
        size = len(self.best.deviations)
        while size:
            plan = self.best.deviations
            cuts = [plan[:start] + plan[start + size :] for start in range(0, len(plan), size)]
            if not any(map(self._attempt, cuts)):
                size //= 2
        if len(plan := self.best.deviations) > 2:
            any(self._attempt([deviation]) for deviation in plan)

    def _merge(self) -> bool:
        """Try to drop one deviation by making another the longest, or the shortest that still reorders something."""
        plan = self.best.deviations
        for kept, deviation in enumerate(plan):
            if deviation.point.kind in (ChoiceKind.RANGE, ChoiceKind.FAULT):
                continue
            for delay_ns in (self._max_delay_ns, min(deviation.point.least_ns, self._max_delay_ns)):
                changed = _with_delay(plan, kept, delay_ns)
                if any(self._attempt(changed[:n] + changed[n + 1 :]) for n in range(len(plan)) if n != kept):
                    return True
        return False

    def _shorten(self, index: int) -> None:
        plan = self.best.deviations
        if index >= len(plan):
            return
        deviation = plan[index]
        delays = _TWO_DIGITS if deviation.point.kind is ChoiceKind.RANGE else _ROUND
        shorter = delays[: bisect.bisect_left(delays, deviation.delay_ns)]
        bisect.bisect_left(shorter, True, key=lambda delay_ns: self._attempt(_with_delay(plan, index, delay_ns)))


def _with_delay(plan: list[Deviation], index: int, delay_ns: int) -> list[Deviation]:
    return [*plan[:index], plan[index]._replace(delay_ns=delay_ns), *plan[index + 1 :]]
