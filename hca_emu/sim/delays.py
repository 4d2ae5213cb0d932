"""Durations, fixed or given as a range."""

from typing import TypeAlias

SECOND = 10**9


class Between:
    """A delay of `low` to `high` seconds. The plain schedule takes `low`, and the explorer tries the rest."""

    __slots__ = ("high", "low")

    def __init__(self, low: float, high: float) -> None:
        if to_ns(low) > to_ns(high):
            raise ValueError(f"a range of delays must give the shorter first, not {low} and then {high}")
        self.low, self.high = low, high

    def __repr__(self) -> str:
        return f"Between({self.low:g}, {self.high:g})"

    def __ge__(self, other: object) -> bool:
        raise TypeError(f"this takes a number of seconds, not {self}: pass fabric.pick({self})")


Delay: TypeAlias = float | Between


def to_ns(seconds: float) -> int:
    if not 0 <= seconds <= 1e9:
        raise ValueError(f"a duration must be between 0 and 1e9 seconds, not {seconds}")
    return round(seconds * SECOND)


def check_delay(delay: Delay) -> Delay:
    if not isinstance(delay, Between):
        to_ns(delay)
    return delay
