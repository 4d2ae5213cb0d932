"""Conditions, events, locks and queues that block in virtual time."""

from collections import OrderedDict, deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Generic, TypeVar

if TYPE_CHECKING:
    from .scheduler import Scheduler
    from .task import Task

__tracebackhide__ = True
T = TypeVar("T")


class Condition:
    """The tasks that wait for some state to change. They wake in the order in which they began to wait."""

    __slots__ = ("_scheduler", "waiters")

    def __init__(self, scheduler: "Scheduler") -> None:
        self._scheduler = scheduler
        self.waiters: list[Task[object]] = []

    def wait(self, what: object, deadline_ns: int | None = None, spinning: bool = False) -> None:
        """Park until notified, or until the deadline."""
        task = self._scheduler.current
        self.waiters.append(task)
        try:
            self._scheduler.park(what, deadline_ns, spinning)
        finally:
            self.waiters.remove(task)

    def wait_for(self, ready: Callable[[], object], what: object, timeout: float | None = None) -> None:
        """Park until ready() holds, which is checked at each notification. Raises Timeout."""
        scheduler = self._scheduler
        deadline_ns = scheduler.deadline(timeout)
        while not ready():
            if deadline_ns is not None and scheduler.now_ns >= deadline_ns:
                raise scheduler.timed_out(what, timeout)
            self.wait(what, deadline_ns)

    def notify_all(self) -> None:
        for task in self.waiters:
            self._scheduler.wake(task)


class Event:
    """A flag that tasks can wait for."""

    def __init__(self, scheduler: "Scheduler", name: str) -> None:
        self.name = name
        self._set = False
        self._changed = Condition(scheduler)

    def is_set(self) -> bool:
        return self._set

    def set(self) -> None:
        self._set = True
        self._changed.notify_all()

    def clear(self) -> None:
        self._set = False

    def wait(self, timeout: float | None = None) -> None:
        self._changed.wait_for(self.is_set, f"{self.name} to be set", timeout)


class Lock:
    """A mutex, granted in the order of asking."""

    def __init__(self, scheduler: "Scheduler", name: str) -> None:
        self.name = name
        self._scheduler = scheduler
        self._line: OrderedDict[Task[object], Condition] = OrderedDict()  # each with its turn; the first holds the lock

    @property
    def _holder(self) -> "Task[object] | None":
        return next(iter(self._line), None)

    def __str__(self) -> str:
        return f"{self.name}, held by {self._holder.name}" if self._holder else self.name

    def locked(self) -> bool:
        return bool(self._line)

    def acquire(self, timeout: float | None = None) -> None:
        task = self._scheduler.current
        if task in self._line:
            raise RuntimeError(f"{task.name} already holds {self.name}")
        self._scheduler.preempt("takes a lock")
        self._line[task] = turn = Condition(self._scheduler)
        try:
            turn.wait_for(lambda: self._holder is task, self, timeout)
        except BaseException:
            self._leave(task)
            raise

    def release(self) -> None:
        task = self._scheduler.current
        if self._holder is not task:
            raise RuntimeError(f"{task.name} does not hold {self}")
        self._leave(task)

    def _leave(self, task: "Task[object]") -> None:
        del self._line[task]
        if self._holder:
            self._line[self._holder].notify_all()

    def __enter__(self) -> None:
        self.acquire()

    def __exit__(self, *exc_info: object) -> None:
        self.release()


class Queue(Generic[T]):
    """First in, first out. With a maxsize, put blocks while it is full."""

    def __init__(self, scheduler: "Scheduler", name: str, maxsize: int = 0) -> None:
        self.name = name
        self.maxsize = maxsize
        self._items: deque[T] = deque()
        self._changed = Condition(scheduler)

    def __len__(self) -> int:
        return len(self._items)

    def put(self, item: T, timeout: float | None = None) -> None:
        self._changed.wait_for(lambda: not 0 < self.maxsize <= len(self), f"room in {self.name}", timeout)
        self._items.append(item)
        self._changed.notify_all()

    def get(self, timeout: float | None = None) -> T:
        self._changed.wait_for(self.__len__, f"an item from {self.name}", timeout)
        self._changed.notify_all()
        return self._items.popleft()
