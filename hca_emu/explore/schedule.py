"""A schedule: the choices of one run, kept as its deviations from the plain schedule, which delays nothing."""

from collections.abc import Iterable
from typing import NamedTuple

from ..sim.explored import ChoicePoint, Chooser

PLAIN_STEP_LIMIT = 1_000_000


class Hang(BaseException):
    """A run exceeded `max_steps`. This is no `Exception`, so that a retry loop does not swallow it."""


class Deviation(NamedTuple):
    """A choice in which a schedule differs from the plain one: a delay, or a fault that is let happen."""

    point: ChoicePoint
    delay_ns: int
    position: int  # among the run's points


class Schedule(Chooser):
    """Takes the deviations of `plan` when their choice points come, and records every point."""

    reported = False  # Nobody reads the report of a run within a search.

    def __init__(self, plan: Iterable[Deviation] = (), max_steps: int = PLAIN_STEP_LIMIT) -> None:
        self.max_steps = max_steps
        self.already_warned: set[object] | None = None  # of findings, within a search
        self.points: list[ChoicePoint] = []
        self.deviations: list[Deviation] = []
        self._plan = {(point.who, point.nth): delay_ns for point, delay_ns, _ in plan}
        self._delays_end_ns = self._steps = 0

    def decide(self, point: ChoicePoint) -> int:
        return self._plan.get((point.who, point.nth), 0)

    def choose(self, point: ChoicePoint) -> int:
        self.points.append(point)
        if delay_ns := min(self.decide(point), point.most_ns):
            self.deviations.append(Deviation(point, delay_ns, len(self.points) - 1))
            self._delays_end_ns = max(self._delays_end_ns, point.time_ns + delay_ns)
        elif point.time_ns >= self._delays_end_ns:  # Waiting out the explorer's own delay is not hanging.
            self._steps += 1
            if self._steps > self.max_steps:
                self._steps = 0
                raise Hang(
                    f"still busy at {point.time_ns / 1e9:.9g} s, after {self.max_steps:,} steps."
                    "\n  If the test really needs so many, raise max_steps."
                )
        return delay_ns
