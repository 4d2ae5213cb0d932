"""A task: a plain blocking function that takes turns with the others."""

from collections.abc import Callable
from types import CoroutineType
from typing import TYPE_CHECKING, Generic, TypeVar, cast

from ..errors import Cancelled
from .stack import Stack
from .sync import Condition

if TYPE_CHECKING:
    from .scheduler import Scheduler

__tracebackhide__ = True
T_co = TypeVar("T_co", covariant=True)

_POLL_COST_NS = 50


class Task(Generic[T_co]):
    """A plain blocking function that takes turns with the others, made by `Fabric.spawn`.

    A task runs until it blocks. Its exception is raised in whoever is joining it, or else at once in the main flow.

    Attributes:
        name: What errors call it.
        daemon: Whether it is a service, whose end `Fabric.run` does not wait for.
        done: Whether it has ended.
    """

    def __init__(self, scheduler: "Scheduler", function: Callable[[], T_co] | None, name: str, daemon: bool) -> None:
        self.name = name
        self.daemon = daemon
        self.shows_progress = not daemon
        self.done = False
        self.parked = False
        self.waiting_for: object = None  # its str() completes "waits for ..."
        self.interrupts: list[BaseException] = []
        self.empty_polls = 0
        self.stack = Stack(None if function is None else lambda: self._run(function))
        self._scheduler = scheduler
        self._result: T_co | None = None
        self._error: BaseException | None = None
        self._ended = Condition(scheduler)

    def __repr__(self) -> str:
        state = "done" if self.done else f"waiting for {self.waiting_for}" if self.parked else "runnable"
        return f"<Task {self.name}: {state}>"

    def join(self, timeout: float | None = None) -> T_co:
        """Block until the task ends, and return its result or raise its exception. A cancelled task gives None.

        Raises:
            Timeout: It has not ended within `timeout` seconds. It goes on running.
        """
        self._ended.wait_for(lambda: self.done, f"task {self.name} to end", timeout)
        if self._error is not None:
            raise self._error
        return cast(T_co, self._result)

    def cancel(self) -> None:
        """Raise `Cancelled` inside the task, where it waits. This does nothing if it has ended."""
        if not self.done:
            self._scheduler.interrupt(self, Cancelled(f"task {self.name} was cancelled"))

    def back_off(self) -> int:
        """Count a poll that found nothing, and return when the next may be.

        After n polls n^3/3 ns have passed: a thousand take a third of a second, and 5,000 reach 45 s.

        :meta private:
        """
        self.empty_polls += 1
        return self._scheduler.now_ns + _POLL_COST_NS + self.empty_polls**2

    def _run(self, function: Callable[[], T_co]) -> None:
        try:
            if self.interrupts:
                raise self.interrupts.pop(0)
            self._result = result = function()
            if isinstance(result, CoroutineType):
                result.close()
                raise TypeError(f"task {self.name} never ran: a task is a plain function that blocks, not an async one")
        except BaseException as error:
            self.end(error)
        else:
            self.end(None)

    def end(self, error: BaseException | None) -> None:
        """Its function has returned or raised, or is stuck where it never will.

        :meta private:
        """
        scheduler = self._scheduler
        if self.done:
            return
        if error is not None and not isinstance(error, Cancelled):
            error.add_note(f"Raised in task {self.name} at {scheduler.now_ns / 1e9:.9g} s.")
            self._error = error
            if not any(joiner.parked for joiner in self._ended.waiters):
                scheduler.fail(error)
        self.done = True
        self._ended.notify_all()
        scheduler.retire(self)
