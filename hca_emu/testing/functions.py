"""Exploring and replaying without pytest."""

import unittest
from collections.abc import Callable
from typing import Any

from ..explore.replays import Replay, unrepeatable
from ..explore.search import Coverage, Search, Settings
from ..explore.story import last_activity, story
from ..explore.tokens import Token
from ..explore.trial import Trial
from ..fabric import Fabric


class ScheduleFailed(AssertionError):
    """A schedule broke the test. What the test raised is the `__cause__`.

    Attributes:
        token: For `replay`.
        deviations: In how many choices the schedule differs from the plain one.
        story: Those choices, what happened meanwhile, and the failure.
        coverage: What the search had tried. None after `replay`.
    """

    def __init__(self, run: Replay, fabric: Fabric, error: BaseException, found: str) -> None:
        self.token = str(run.token)
        self.deviations = len(run.deviations)
        self.story = story(run, fabric, error)
        self.coverage: Coverage | None = None
        parts = [f"{found}{self.story}", *(f"{title}:\n{text}" for title, text in last_activity(fabric).items())]
        super().__init__("\n\n".join([*parts, f'To run it again: hca_emu.testing.replay(test, "{self.token}")']))


def _ends_the_search(error: BaseException) -> bool:
    """Skipping is an exception too, in unittest and in pytest."""
    return isinstance(error, KeyboardInterrupt | unittest.SkipTest) or type(error).__name__ in ("Skipped", "Exit")


def _attempt(test: Callable[[Fabric], object], trial: Trial) -> BaseException | None:
    try:
        with trial as fabric:
            test(fabric)
    except BaseException as error:
        if _ends_the_search(error):
            raise
        return error
    return None


def explore(
    test: Callable[[Fabric], object],
    schedules: int = 1000,
    *,
    seed: int = 0,
    max_delay: float = Settings.max_delay,
    max_steps: int | None = None,
    shard: tuple[int, int] = (0, 1),
    fabric: dict[str, Any] | None = None,
) -> Coverage:
    """Run `test(fabric)` under many schedules, each on a fresh fabric, to look for a race.

    Args:
        test: It fails by raising, or by leaving something open or running.
        schedules: The most to try.
        seed: Chooses the random ones.
        max_delay: The longest, in seconds, that one deviation puts off a task, a timer or a packet.
        max_steps: How many choice points a run may pass before it counts as hung. By default that follows from the
            length of the plain schedule.
        shard: This search's index, and how many searches share the schedules.
        fabric: The keywords of each run's `Fabric`, and `check_leaks`.

    Returns:
        What was tried, if every schedule passed.

    Raises:
        ScheduleFailed: A schedule broke the test. It has been shrunk to as few deviations as still fail.
        Diverged: A schedule failed, and passed when it was run again.
    """
    __tracebackhide__ = True
    if not callable(test):
        raise TypeError(f"cannot explore: the test must be a function that takes a fabric, not {test!r}")
    name, options = getattr(test, "__name__", "test"), fabric or {}
    settings = Settings(schedules, seed, max_delay, max_steps, shard)
    search = Search(lambda schedule: _attempt(test, Trial(schedule, **options)), settings)
    if (failing := search.run(name)) is None:
        return search.coverage
    trial = Trial(run := Replay(Token.of(name, failing)), **options)
    if (error := _attempt(test, trial)) is None:
        raise unrepeatable(repr(search.error)) from search.error
    failure = ScheduleFailed(run, trial.fabric, error, search.discovery)
    failure.coverage = search.coverage
    raise failure from error


def replay(test: Callable[[Fabric], object], token: str, *, fabric: dict[str, Any] | None = None) -> None:
    """Run `test(fabric)` once, under a recorded schedule.

    Args:
        test: The function that was explored.
        token: From a `ScheduleFailed`, or from pytest's report.
        fabric: As it was given to `explore`.

    Raises:
        ScheduleFailed: The test fails under that schedule.
        Diverged: The code no longer does what the token recorded.
        TokenError: The token is mistyped, or of another version.
    """
    __tracebackhide__ = True
    trial = Trial(run := Replay(Token.parse(token)), **fabric or {})
    error = _attempt(test, trial)
    if diverged := run.divergence():
        raise diverged from error
    if error is not None:
        raise ScheduleFailed(run, trial.fabric, error, run.caveat()) from error
