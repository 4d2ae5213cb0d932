"""The part of a fabric that everything on a host may use: the clock, the tasks, the trace and the hooks."""

import contextlib
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from ..sim import Between, Delay, Event, Lock, Queue, Scheduler, Task, Timer
from ..trace import Trace
from .calls import Hooks, preempt_around

if TYPE_CHECKING:
    from ..trace.records import MadReader

T = TypeVar("T")


class BaseFabric:
    def __init__(self, scheduler: Scheduler, read_mad: "MadReader") -> None:
        self.engine, self.scheduler = scheduler.engine, scheduler
        self.trace = Trace(scheduler, read_mad)
        self.hooks = Hooks([preempt_around] if scheduler.exploring else [])
        # Called with the words for each error event and, live, each failed or refused request.
        self.on_explanation: Callable[[str], object] | None = None
        self.closers: list[Callable[[], object]] = []  # called at close(), once the tasks have ended
        self.patience = 10.0

    def explain(self, words: Callable[[], str]) -> None:
        """:meta private:"""
        if self.on_explanation is not None:
            self.on_explanation(words())

    # Time and tasks

    @property
    def now(self) -> float:
        """The time on the fabric's clock, in seconds."""
        return self.scheduler.now_ns / 1e9

    @property
    def now_ns(self) -> int:
        """The time on the fabric's clock, as an exact number of nanoseconds."""
        return self.scheduler.now_ns

    def spawn(
        self, function: Callable[..., T], *args: object, name: str | None = None, daemon: bool = False
    ) -> Task[T]:
        """Run `function(*args)` as a task, from the next time that the caller blocks.

        Blocking calls work in a task as in the main flow. Real ones, such as `time.sleep`, stop the whole fabric.
        `name` appears in errors, and `run` does not wait for a `daemon`.
        """
        name = name or getattr(function, "__name__", None) or "task"
        return self.scheduler.spawn(functools.partial(function, *args), name, daemon=daemon)

    def pick(self, delay: Delay, what: str = "a delay") -> float:
        """Return the seconds that a delay, which may be a `Between`, takes in this run.

        `what` names it in a failure's report.
        """
        return self.scheduler.pick(delay, what)

    def call_later(self, seconds: Delay, function: Callable[..., object], *args: object) -> Timer:
        """Call `function(*args)` after `seconds`, which may be a `Between`. The function must not block."""
        if isinstance(seconds, Between):
            seconds = self.pick(seconds, f"the wait for {getattr(function, '__name__', 'a timer')}")
        return self.scheduler.call_later(seconds, functools.partial(function, *args))

    def sleep(self, seconds: Delay) -> None:
        """Block for `seconds` on the fabric's clock, which may be a `Between`. Other tasks run meanwhile."""
        self.scheduler.sleep(self.pick(seconds, "a sleep") if isinstance(seconds, Between) else seconds)

    def timeout(self, seconds: float) -> contextlib.AbstractContextManager[None]:
        """Return a context manager that raises `Timeout` in its block if that is still waiting after `seconds`."""
        return self.scheduler.timeout(seconds)

    def event(self, name: str = "an event") -> Event:
        """Make a flag that tasks can wait for. `name` appears in errors."""
        return Event(self.scheduler, name)

    def lock(self, name: str = "a lock") -> Lock:
        """Make a mutex for tasks. `name` appears in errors."""
        return Lock(self.scheduler, name)

    def queue(self, name: str = "a queue", *, maxsize: int = 0) -> Queue[Any]:
        """Make a queue for tasks, which is unbounded if `maxsize` is 0. `name` appears in errors."""
        return Queue(self.scheduler, name, maxsize)

    def run(self) -> None:
        """Run until all but daemon tasks have ended and then, if there are no daemons, until the fabric is idle.

        Only the main flow may call this, `run_until`, `run_until_idle` or `step`. At one instant, ready tasks go first,
        then the engine, then timers, each in order.

        Raises:
            Deadlock: A task waits for something that can no longer happen.
        """
        self.scheduler.run()

    def run_until(self, condition: Callable[[], T], timeout: float | None = None) -> T:
        """Run until `condition()` gives something true, and return that. It is checked after every step.

        Raises:
            Timeout: It is not true within `timeout` seconds.
            Deadlock: Nothing more can happen.
        """
        return self.scheduler.run_until(condition, timeout)

    def run_until_idle(self) -> None:
        """Run until nothing is left but blocked tasks, daemons' timers and endless retries."""
        self.scheduler.run_until_idle()

    def step(self) -> bool:
        """Run one task until it blocks, or one timer, or one piece of the engine's work.

        Return False if there was none.
        """
        return self.scheduler.step()
