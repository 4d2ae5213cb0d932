"""Durations, fixed or given as a range."""

from typing import TypeAlias

from ..errors import InputError

SECOND = 10**9


class Between:
    """A delay of `low` to `high` seconds. An ordinary run takes `low`, and the explorer tries the rest."""

    __slots__ = ("high", "low")

    def __init__(self, low: float, high: float) -> None:
        if to_ns(low) > to_ns(high):
            raise InputError(f"a range of delays must give the shorter first, not {low} and then {high}")
        self.low, self.high = low, high

    def __repr__(self) -> str:
        return f"Between({self.low:g}, {self.high:g})"


Delay: TypeAlias = float | Between


def to_ns(seconds: float) -> int:
    try:
        if 0 <= seconds <= 1e9:
            return round(seconds * SECOND)
    except TypeError:
        fix = f": pass fabric.pick({seconds})" if isinstance(seconds, Between) else ""
        raise TypeError(f"this takes a number of seconds, not {seconds!r}{fix}") from None
    raise InputError(f"a duration must be between 0 and 1e9 seconds, not {seconds}")


def check_delay(delay: Delay) -> Delay:
    if not isinstance(delay, Between):
        to_ns(delay)
    return delay
