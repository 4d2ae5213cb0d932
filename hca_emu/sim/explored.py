"""A scheduler that asks before everything that could just as well happen later.

Every choice has one form: something is about to happen, and the chooser says how many nanoseconds to put it off by.
Answering 0 every time gives the plain schedule. A point is named by who it concerns and by how many such points that
party has had, so that it keeps its name when others are put off.
"""

import abc
import enum
import functools
import heapq
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from .._engine import NEVER, Engine
from .._engine.enums import PACKET_NAMES
from .._engine.raw import ffi, lib
from .delays import SECOND, Between, Delay, to_ns
from .scheduler import Hardware, Scheduler, Timer
from .task import Task

__tracebackhide__ = True
T = TypeVar("T")

LIBRARY_TIMER = "a timer of the"
# Replay tokens hash a timer's name, which has its class in it. So a class that is renamed keeps its first name here.
_NAMES_IN_TOKENS = {"BaseID": "Endpoint", "_PortGroup": "_Group"}


class ChoiceKind(enum.Enum):
    TASK = enum.auto()
    TIMER = enum.auto()
    PACKET = enum.auto()
    RANGE = enum.auto()  # a delay that was given as a range; `time_ns` is its earliest end, and `what` its low in ns
    FAULT = enum.auto()  # one that the test allows; 1 makes it happen


class ChoicePoint(NamedTuple):
    kind: ChoiceKind
    who: str
    nth: int
    what: str
    time_ns: int
    least_ns: int  # any shorter delay lets nothing else come first
    most_ns: int  # any longer one is beyond what hardware, or the test, allows
    rivals: tuple[str, ...] = ()  # the other tasks that are ready


class Chooser(abc.ABC):
    @abc.abstractmethod
    def choose(self, point: ChoicePoint) -> int: ...

    def scheduler(self, engine: Engine, hardware: Hardware, seed: int) -> Scheduler:
        return ExploredScheduler(engine, hardware, seed, self)


def _timer_name(callback: Any) -> str:
    function = callback.func if isinstance(callback, functools.partial) else callback
    name: str = getattr(function, "__qualname__", type(function).__name__)
    if str(getattr(function, "__module__", "")).startswith("hca_emu."):
        owner = name.partition(".")[0]
        return f"{LIBRARY_TIMER} {_NAMES_IN_TOKENS.get(owner, owner)}"
    return f"the timer for {name.rpartition('.')[2]}"


class ExploredScheduler(Scheduler):
    exploring = True

    def __init__(self, engine: Engine, hardware: Hardware, seed: int, chooser: Chooser) -> None:
        super().__init__(engine, hardware, seed)
        self._chooser = chooser
        self._counts: Counter[str] = Counter()
        self._names = {self.main: self.main.name}
        self._name_counts: Counter[str] = Counter()
        self._late_timers: set[Timer] = set()
        self._late_until: dict[str, int] = {}  # for each sender whose packets were put off
        self._extras: dict[object, int] = {}
        self._offers: dict[str, Callable[[], object]] = {}
        self._work = ffi.new("struct hca_work *")
        self._main_is_scheduling = self._failed = False
        self._advance_engine = self._advance_stepwise

    def _ask(self, kind: ChoiceKind, who: str, what: str, time_ns: int, *bounds: Any) -> int:
        self._counts[who] = nth = self._counts[who] + 1
        return self._chooser.choose(ChoicePoint(kind, who, nth, what, time_ns, *bounds))

    def _next_timer_ns(self) -> int:
        return self.timers[0][0] if self.timers else NEVER

    # Ranges and faults

    def pick(self, delay: Delay, what: str) -> float:
        if not isinstance(delay, Between) or self._closing:
            return super().pick(delay, what)
        low_ns, key = to_ns(delay.low), (what, delay.low, delay.high)
        # A delay keeps its length until the next deviation, so an SA that is slow throughout is one deviation.
        extra_ns = self._ask(ChoiceKind.RANGE, what, str(low_ns), self.now_ns + low_ns, 1, to_ns(delay.high) - low_ns)
        self._extras[key] = extra_ns = extra_ns or self._extras.get(key, 0)
        return (low_ns + extra_ns) / SECOND

    def allows(self, fault: str, occasion: str) -> bool:
        return not self._closing and bool(self._ask(ChoiceKind.FAULT, fault, occasion, self.now_ns, 1, 1))

    def offer(self, fault: str, begin: Callable[[], object]) -> None:
        self._offers[fault] = begin

    def _make_offers(self, occasion: str) -> bool:
        """Whether a fault began."""
        taken = [fault for fault in self._offers if self.allows(fault, occasion)]
        for fault in taken:
            self.in_callback = True
            try:
                self._offers.pop(fault)()
            finally:
                self.in_callback = False
            self.take_reports()
        return bool(taken)

    # Tasks

    def spawn(self, function: Callable[[], T], name: str, **options: Any) -> Task[T]:
        def start() -> T:
            self.preempt("starts")
            return function()

        task = super().spawn(start, name, **options)
        self._name_counts[name] += 1
        self._names[task] = name if self._name_counts[name] == 1 else f"{name} #{self._name_counts[name]}"
        return task

    def park(self, what: object, deadline_ns: int | None = None, spinning: bool = False) -> None:
        super().park(what, deadline_ns, spinning)
        if not (spinning or (self.current is self.main and (self._main_awaits_idle or self._main_awaits_tasks))):
            self.preempt("wakes up")

    def _run_ready(self, count: int) -> None:
        self._main_is_scheduling = True
        try:
            super()._run_ready(count)
        finally:
            self._main_is_scheduling = False

    def preempt(self, what: str) -> None:
        if self.in_callback or self._closing:
            return
        task, now_ns = self.current, self.clock[0]
        who = self._names[task]
        if self._offers:
            self._make_offers(f"before {who} {what}")
        rivals: tuple[str, ...] = ()
        if self.ready:
            rivals = tuple(
                self._names[other] for other in self.ready if not (other is self.main and self._main_is_scheduling)
            )
        if rivals or lib.hca_advance(self.engine.actor, -1, 0) == lib.HCA_STOP_REPORT:
            next_ns = now_ns
        else:
            next_ns = max(now_ns, min(lib.hca_next_deadline(self.engine.actor), self._next_timer_ns()))
        if delay_ns := self._ask(ChoiceKind.TASK, who, what, now_ns, next_ns - now_ns + 1, NEVER, rivals):
            self._stall(task, now_ns + delay_ns)

    def _stall(self, task: Task[object], until_ns: int) -> None:
        """The task did not ask to wait, so a cancellation or a timeout is held until it next does."""
        kept, task.interrupts = task.interrupts, []
        timer = self.call_at(until_ns, functools.partial(self.wake, task))
        task.waiting_for = "its turn"
        try:
            while timer.callback is not None:
                task.parked = True
                try:
                    self._give_way(task)
                except BaseException as error:
                    if self._closing or (task is self.main and self._failed):
                        self._failed = False
                        raise
                    kept.append(error)
        finally:
            task.parked = False
            task.interrupts[:0] = kept
            timer.cancel()

    def fail(self, error: BaseException) -> None:
        self._failed = True
        super().fail(error)

    # Timers

    def _fire_timer(self) -> None:
        timers = self.timers
        when_ns, _, timer = timers[0]
        if timer in self._late_timers or getattr(timer.callback, "func", None) == self.wake:
            super()._fire_timer()
            return
        others = [lib.hca_next_deadline(self.engine.actor), *(entry[0] for entry in timers[1:3])]
        least_ns = max(0, min(others) - when_ns) + 1
        delay_ns = self._ask(ChoiceKind.TIMER, _timer_name(timer.callback), "fires", self.now_ns, least_ns, NEVER)
        if not delay_ns:
            super()._fire_timer()
            return
        self._late_timers.add(timer)
        heapq.heapreplace(timers, (self.now_ns + delay_ns, next(self._order), timer))
        while timers[0][2].callback is None:
            heapq.heappop(timers)

    # Packets

    def _advance_stepwise(self, actor: Any, until_ns: int, steps: int) -> int:
        stop: int = lib.hca_advance(actor, until_ns, 0)
        while stop == lib.HCA_STOP_STEPS and steps:
            steps -= 1
            lib.hca_next_work(actor, self._work)
            if self._work.node and self._offers and self._make_offers("before a packet"):
                return int(lib.HCA_STOP_REPORT)  # which makes the loop look at everything afresh
            stop = lib.hca_advance(actor, until_ns, 0 if self._put_off(self._work) else 1)
        return stop

    def _put_off(self, work: Any) -> bool:
        if not work.node:
            return False
        who = f"{'from' if work.is_sent else 'posted to'} QP {work.qp_number:#x} at {self.engine.node_names[work.node]}"
        time_ns = work.time_ns
        delay_ns = self._late_until.get(who, -1) - time_ns
        if delay_ns < 0:
            what = "MAD" if work.qp_number <= 1 else PACKET_NAMES[work.kind].replace("_", " ")
            least_ns = max(0, min(work.following_ns, self._next_timer_ns()) - time_ns) + 1
            if delay_ns := self._ask(ChoiceKind.PACKET, who, what, time_ns, least_ns, work.slack_ns):
                self._late_until[who] = time_ns + delay_ns
        if delay_ns:
            lib.hca_postpone_work(self.engine.actor, delay_ns)
        return bool(delay_ns)
