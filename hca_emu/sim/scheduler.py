"""The loop that interleaves tasks, Python timers and the engine on one clock.

There is no scheduler task. Whoever parks runs the loop until some task is ready, and switches straight to it; the main
flow is a task like the others. At one instant, ready tasks go first, then the engine, then timers, each in order.

Timers of daemon tasks and of polling loops are background timers: they fire, but are not a reason to go on waiting.
"""

import contextlib
import functools
import heapq
import itertools
from _thread import get_ident as _get_ident
from collections import deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from .._engine import NEVER, ClosedError, Engine
from .._engine.raw import ffi, lib
from ..errors import Cancelled, Deadlock, InputError, Timeout
from .delays import SECOND, Between, Delay, to_ns
from .task import Task

if TYPE_CHECKING:
    import random

__tracebackhide__ = True
T = TypeVar("T")

_next_report, _STOP_REPORT = lib.hca_next_report, lib.HCA_STOP_REPORT
_LAST_INSTANT_NS = 1 << 62
_BATCH = 1024  # engine steps between two checks for progress
# With only background timers left, a wait is a deadlock after this long; sooner if endless retries cost real time.
_PATIENCE_NS = 3600 * SECOND
_RETRYING_PATIENCE_NS = 60 * SECOND


class Hardware(Protocol):
    """What the scheduler needs from the layers above it."""

    def dispatch(self, report: Any) -> None: ...

    def only_retrying(self, afresh: bool) -> bool:
        """Whether the engine has done nothing but endless retries since the last call with `afresh`."""

    def hints(self) -> list[str]:
        """What may be keeping tasks waiting."""


class Timer:
    """A pending call, from `Fabric.call_later`."""

    __slots__ = ("_scheduler", "background", "callback")

    def __init__(self, scheduler: "Scheduler", callback: Callable[[], object], background: bool) -> None:
        self._scheduler = scheduler
        self.callback: Callable[[], object] | None = callback
        self.background = background

    def cancel(self) -> None:
        """Stop the call from being made. This does nothing if it has been made or cancelled."""
        if self.callback is not None:
            self.callback = None
            self._scheduler.forget(self)


class Scheduler:
    exploring = False

    def __init__(self, engine: Engine, hardware: Hardware, seed: int) -> None:
        self.engine = engine
        self.seed = seed
        self.clock: Any = lib.hca_clock(engine.actor) if engine.virtual_time else None
        self.started_ns = self.now_ns
        self.main: Task[object] = Task(self, None, "the main flow", daemon=False)
        self.current = self.main
        self.ready: deque[Task[object]] = deque()
        self.timers: list[tuple[int, int, Timer]] = []
        self.in_callback = False
        self._hardware = hardware
        self._advance_engine: Callable[[Any, int, int], int] = lib.hca_advance
        self._tasks: dict[Task[object], None] = {}
        self._essential_tasks = 0
        self._order = itertools.count()
        self._pending_timers = self._foreground_timers = 0
        self._report = ffi.new("struct hca_report *")
        self._closing = False
        self._main_awaits_idle = self._main_awaits_tasks = False
        self._progressed = True  # since the loop last looked
        self._progress_ns = self._steps = self._next_look = 0
        self._retrying = False
        self._timers_from_background = False  # the pending timers were set by background timers

    @functools.cached_property
    def random(self) -> "random.Random":
        """The one source of random choices in Python."""
        import random

        return random.Random(self.seed)

    @property
    def now_ns(self) -> int:
        now: int = lib.hca_now(self.engine.actor) if self.clock is None else self.clock[0]
        return now

    def deadline(self, timeout: float | None) -> int | None:
        return None if timeout is None else self.now_ns + to_ns(timeout)

    # Choices, which only an explored schedule makes

    def preempt(self, what: str) -> None:
        """Others may come first before the current task does `what`."""

    def allows(self, fault: str, occasion: str) -> bool:
        """Whether a fault that may happen does so now."""
        return False

    def offer(self, fault: str, begin: Callable[[], object]) -> None:
        """A fault may begin at any later point, once."""

    def pick(self, delay: Delay, what: str) -> float:
        """The seconds that `what`, such as "the SM's start", takes this time."""
        return delay.low if isinstance(delay, Between) else delay

    # Timers

    def call_at(self, when_ns: int, callback: Callable[[], object], *, background: bool = False) -> Timer:
        if when_ns > _LAST_INSTANT_NS:
            raise InputError("the clock ends after 146 years")
        timer = Timer(self, callback, background)
        heapq.heappush(self.timers, (when_ns, next(self._order), timer))
        self._pending_timers += 1
        self._foreground_timers += not background
        return timer

    def call_later(self, seconds: float, callback: Callable[[], object], *, background: bool = False) -> Timer:
        """Run a callback, which must not block."""
        return self.call_at(self.now_ns + to_ns(seconds), callback, background=background)

    def forget(self, timer: Timer) -> None:
        """Account for a timer that was cancelled or has fired. The top of the heap is always a pending timer."""
        self._pending_timers -= 1
        self._foreground_timers -= not timer.background
        timers = self.timers
        if len(timers) > 2 * self._pending_timers + 64:
            timers[:] = sorted(entry for entry in timers if entry[2].callback is not None)
        while timers and timers[0][2].callback is None:
            heapq.heappop(timers)

    # Tasks

    def spawn(self, function: Callable[[], T], name: str, *, daemon: bool = False, incidental: bool = False) -> Task[T]:
        """An `incidental` task does a callback's work: it is waited for, but is no sign of progress."""
        if self._closing:
            raise ClosedError("the fabric is closed")
        self.engine.require_own_thread()
        task = Task(self, function, name, daemon)
        task.shows_progress = not (daemon or incidental)
        self._tasks[task] = None
        self._essential_tasks += not daemon
        self.ready.append(task)
        self._progressed |= not incidental
        return task

    @property
    def tasks(self) -> list[Task[object]]:
        """Those that have not ended."""
        return list(self._tasks)

    def retire(self, task: Task[object]) -> None:
        del self._tasks[task]
        self._essential_tasks -= not task.daemon
        self._progressed |= task.shows_progress
        if self._main_awaits_tasks and not self._essential_tasks:
            self.wake(self.main)

    def wake(self, task: Task[object]) -> None:
        if task.parked:
            task.parked = False
            self.ready.append(task)

    def interrupt(self, task: Task[object], error: BaseException) -> None:
        task.interrupts.append(error)
        self.wake(task)

    def fail(self, error: BaseException) -> None:
        """Raise `error` in the main flow before anything else runs."""
        self.interrupt(self.main, error)
        if self.main in self.ready:
            self.ready.remove(self.main)
            self.ready.appendleft(self.main)

    def park(self, what: object, deadline_ns: int | None = None, spinning: bool = False) -> None:
        """Let others run until this task is woken or the deadline comes. Callers check which it was."""
        task = self.current
        if _get_ident() != self.engine.thread:
            self.engine.require_own_thread()
        if self.in_callback or self._closing or (self.clock is None and task is self.main):
            raise self._cannot_block(what)
        if not spinning:
            task.empty_polls = 0
        if task.shows_progress and task.empty_polls <= 1:
            self._progressed = True
        if task.interrupts:
            raise task.interrupts.pop(0)
        timer = None
        if deadline_ns is not None:
            timer = self.call_at(deadline_ns, functools.partial(self.wake, task), background=spinning or task.daemon)
        task.waiting_for = what
        task.parked = True
        try:
            self._give_way(task)
        finally:
            task.parked = False
            if timer is not None:
                timer.cancel()

    def _cannot_block(self, what: object) -> BaseException:
        if self._closing:
            return ClosedError("the fabric is closed") if self.current is self.main else Cancelled()
        who = "a callback" if self.in_callback else "the main flow of a live fabric"
        return RuntimeError(f"{who} cannot wait for {what}: spawn a task for that")

    def _give_way(self, task: Task[object]) -> None:
        ready = self.ready
        try:
            while True:
                while not ready:
                    try:
                        self.take_reports()
                        if not ready and not self._advance(_BATCH):
                            self._on_stall()
                    except BaseException as error:
                        self.fail(error)
                self.current = chosen = ready.popleft()
                if chosen is not task:
                    task.stack.switch_to(chosen.stack, self.main.stack)
                # A task that ends returns to the main flow's stack whether or not the main flow is ready.
                if self.current is task:
                    break
        except BaseException:
            self._recover(task)
            raise
        if task.interrupts:
            raise task.interrupts.pop(0)

    def _recover(self, running: Task[object]) -> None:
        """Ctrl-C may come between any two steps, and leave a task off the ready list or half ended."""
        self.current = running
        for task in self.tasks:
            if task.stack.has_ended:
                task.done = True
                self.retire(task)
        self.ready.clear()
        self.ready.extend(task for task in (self.main, *self._tasks) if not task.parked and task is not running)

    def _run_ready(self, count: int) -> None:
        self.ready.insert(count, self.main)
        self._give_way(self.main)

    def sleep(self, seconds: float) -> None:
        deadline_ns = self.now_ns + to_ns(seconds)
        self.park(f"a sleep of {seconds:g} s to end", deadline_ns)

    @contextlib.contextmanager
    def timeout(self, seconds: float) -> Iterator[None]:
        task = self.current

        raised: list[BaseException] = []

        def expire() -> None:
            raised.append(self.timed_out(task.waiting_for, seconds))
            self.interrupt(task, raised[0])

        timer = self.call_later(seconds, expire, background=task.daemon)
        try:
            yield
        finally:
            timer.cancel()
            if raised and raised[0] in task.interrupts:  # the block ended without waiting again
                task.interrupts.remove(raised[0])

    # The loop

    def take_reports(self) -> None:
        actor, report = self.engine.actor, self._report
        if not self.in_callback:
            self.in_callback = True
            try:
                while _next_report(actor, report):
                    self._hardware.dispatch(report)
            finally:
                self.in_callback = False

    def _fire_timer(self) -> None:
        timer = self.timers[0][2]
        callback = timer.callback
        assert callback is not None
        timer.cancel()
        self._timers_from_background |= timer.background and not self._foreground_timers
        self._progressed |= not (timer.background or self._timers_from_background)
        self.in_callback = True
        try:
            callback()
        finally:
            self.in_callback = False

    def _advance(self, steps: int) -> bool:
        """Do the next piece of work that is not a task's. False if there is none worth doing."""
        actor, timers = self.engine.actor, self.timers
        until = timers[0][0] if timers else NEVER - 1
        engine_first = steps == 1 and lib.hca_next_deadline(actor) <= until
        stop = self._advance_engine(actor, until, steps)
        if engine_first and stop == lib.HCA_STOP_TIME:
            stop = lib.HCA_STOP_STEPS  # a single step must not go on to a timer
        if stop == _STOP_REPORT:
            self.take_reports()
            return True
        if not self._foreground_timers and self._is_stalled(steps, until, stop == lib.HCA_STOP_STEPS):
            return False
        if stop == lib.HCA_STOP_TIME:
            if not timers:
                return False
            lib.hca_set_time(actor, max(until, self.clock[0]))
            self._fire_timer()
        return True

    def _is_stalled(self, steps: int, next_timer_ns: int, engine_has_more: bool) -> bool:
        """With no foreground timer left: is all that remains endless retries and background timers?"""
        if self._progressed:
            self._progressed = self._retrying = self._timers_from_background = False
            self._progress_ns, self._steps, self._next_look = self.clock[0], 0, _BATCH
        if engine_has_more or lib.hca_next_deadline(self.engine.actor) != NEVER:
            self._steps += steps if engine_has_more else 1
            if self._steps >= self._next_look:
                self._retrying = self._hardware.only_retrying(afresh=self._next_look == _BATCH)
                self._next_look = 2 * self._steps
            if not self._retrying:
                return False
        if self._main_awaits_idle or not self.timers:
            return True
        return next_timer_ns - self._progress_ns > (_RETRYING_PATIENCE_NS if self._retrying else _PATIENCE_NS)

    def _on_stall(self) -> None:
        if not self._main_awaits_idle:
            raise self._deadlock()
        self.wake(self.main)

    def describe_waits(self) -> list[str]:
        waits = [f"{task.name} waits for {task.waiting_for}." for task in (self.main, *self._tasks) if not task.daemon]
        return [*waits, *self._hardware.hints()]

    def _deadlock(self) -> Deadlock:
        headline = f"nothing more can happen at {self.now_ns / SECOND:.9g} s."
        return Deadlock("\n  ".join([headline, *self.describe_waits()]))

    def timed_out(self, what: object, seconds: float | None) -> Timeout:
        return Timeout("\n  ".join([f"waited {seconds:g} s for {what}.", *self._hardware.hints()]))

    # Driving it from the main flow

    def require_main_flow(self, verb: str) -> None:
        self.engine.require_own_thread()
        if self.current is not self.main or self.in_callback:
            raise RuntimeError(f"{verb}() is for the main flow, not for a task or a callback")

    def _require_steppable(self, verb: str) -> None:
        self.require_main_flow(verb)
        if self._closing or self.clock is None:
            raise self._cannot_block(f"{verb}()")

    def step(self) -> bool:
        self._require_steppable("step")
        if not self.ready:
            return self._advance(1)
        self._run_ready(1)
        return True

    def run_until(self, condition: Callable[[], T], timeout: float | None = None) -> T:
        self._require_steppable("run_until")
        what = f"{getattr(condition, '__name__', 'a condition')}() to hold"
        timer = None if timeout is None else self.call_later(timeout, lambda: None)
        self._progressed = True
        try:
            while not (result := condition()):
                self.main.waiting_for = what
                if timer is not None and timer.callback is None:
                    raise self.timed_out(what, timeout)
                if not self.step():
                    if result := condition():
                        break
                    raise self._deadlock()
        finally:
            if timer is not None:
                timer.cancel()
        return result

    def run_until_idle(self) -> None:
        self._require_steppable("run_until_idle")
        self._main_awaits_idle = True
        try:
            self.park("the fabric to fall idle")
        finally:
            self._main_awaits_idle = False

    def run(self) -> None:
        self._require_steppable("run")
        self._main_awaits_tasks = True
        try:
            while True:
                if self._essential_tasks:
                    self.park("the tasks to end")
                    continue
                # A service may never fall idle.
                if not self._tasks:
                    self.run_until_idle()
                if not self._essential_tasks:
                    break
        finally:
            self._main_awaits_tasks = False

    # Driving a live fabric from a select loop

    def run_due(self) -> None:
        """Do everything that is due on the monotonic clock. Never blocks."""
        while True:
            now_ns = self.now_ns
            stop = lib.hca_advance(self.engine.actor, now_ns, _BATCH)
            self.take_reports()
            while self.timers and self.timers[0][0] <= now_ns:
                self._fire_timer()
                self.take_reports()
            if self.ready:
                self._run_ready(len(self.ready))
            elif stop != _STOP_REPORT:
                return

    def next_deadline(self) -> int | None:
        """When run_due() next has work, on the clock of now_ns. None if it has none."""
        deadline_ns: int = min(lib.hca_next_deadline(self.engine.actor), self.timers[0][0] if self.timers else NEVER)
        return self.now_ns if self.ready else None if deadline_ns == NEVER else deadline_ns

    def close(self) -> None:
        """Cancel the tasks and let them unwind. The clock then stands still."""
        self._closing = True
        for task in self._tasks:
            task.cancel()
        errors = []
        while self._tasks:
            try:
                if not self.ready:
                    self._recover(self.main)
                self._run_ready(len(self.ready))
            except BaseException as error:
                errors.append(error)
        self.stop_clock()
        if errors:
            raise errors[0]

    def stop_clock(self) -> None:
        """The running clock lies in the arena, which is about to go."""
        self._closing = True
        self.clock = [self.now_ns]
