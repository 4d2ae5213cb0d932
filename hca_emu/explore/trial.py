"""One run of a test on a fresh fabric, with the checks at its end."""

import contextlib
from typing import Any

from ..check.leaks import LeakError, note_origins
from ..check.leaks import check_leaks as check_for_leaks
from ..fabric import Fabric
from ..sim import Task
from .replays import Replay
from .schedule import Schedule

_GRACE_SECONDS = 60
_EVENTS_KEPT = 200
_EVENTS_KEPT_FOR_A_STORY = 20_000
_EVENTS_KEPT_FOR_A_TIMELINE = 100_000


class Trial:
    """One run of a test on a fresh fabric, with the checks that the `fabric` fixture makes at its end.

    `with Trial() as fabric:` gives the fabric. Leaving the block raises for leaks, for faults that never fired and
    for tasks that failed.

    Args:
        schedule: The schedule to follow, which a search supplies. By default the plain one.
        check_leaks: Whether objects left open and tasks left running are failures.
        **options: Keywords of `Fabric`.

    Attributes:
        fabric: The run's fabric.
    """

    def __init__(self, schedule: Schedule | None = None, *, check_leaks: bool = True, **options: Any) -> None:
        self.fabric = Fabric(chooser=schedule, **options)
        if isinstance(schedule, Replay):
            schedule.fabric = self.fabric
        self.fabric.findings.already_warned = schedule.already_warned if schedule else None
        self._check_leaks = check_leaks
        self._is_reported = schedule is None or schedule.reported
        if self._is_reported:
            note_origins(self.fabric)
            self.fabric.trace.stand_by(_EVENTS_KEPT if schedule is None else _EVENTS_KEPT_FOR_A_STORY)

    def keep_for_a_timeline(self) -> None:
        """Keep enough events to draw a timeline. Call this before anything happens on the fabric."""
        if self._is_reported:
            self.fabric.trace.stand_by(_EVENTS_KEPT_FOR_A_TIMELINE)

    def await_tasks(self) -> None:
        """Once the test's body has returned, give the tasks that it did not wait for 60 virtual seconds to end.

        Raises:
            LeakError: A task that is no daemon is still running.
        """
        __tracebackhide__ = True
        fabric, scheduler = self.fabric, self.fabric.scheduler
        if fabric.engine.closed:
            return
        if scheduler.main.interrupts:
            raise scheduler.main.interrupts.pop(0)
        if not (self._check_leaks and self._unfinished()):
            return
        expired = fabric.event()
        timer = fabric.call_later(_GRACE_SECONDS, expired.set)
        fabric.run_until(lambda: not self._unfinished() or expired.is_set())
        timer.cancel()
        if tasks := self._unfinished():
            waits = [f"{task.name} waits for {task.waiting_for}." for task in tasks]
            fix = "Fix: let it end, cancel it, or spawn it with daemon=True."
            raise LeakError("\n  ".join(["a task was left running:", *waits, fix]))

    def _unfinished(self) -> list[Task[object]]:
        return [task for task in self.fabric.scheduler.tasks if not task.daemon]

    def finish(self) -> None:
        """Make the checks at the end of a test that has passed so far, and close the fabric.

        Raises:
            LeakError: Something was left open or running.
        """
        __tracebackhide__ = True
        if self.fabric.engine.closed:
            return
        with self.fabric:
            self.await_tasks()
            self.fabric.scheduler.close()  # Tasks close things as they unwind.
            if self._check_leaks:
                check_for_leaks(self.fabric)

    def abort(self) -> None:
        """Close the fabric without checks, since what a failed test left behind would only hide why it failed."""
        with contextlib.suppress(Exception):
            self.fabric.close()

    def __enter__(self) -> Fabric:
        return self.fabric

    def __exit__(self, error_type: object, *rest: object) -> None:
        __tracebackhide__ = True
        if error_type is None:
            self.finish()
        else:
            self.abort()
