"""Conditions, events, locks and queues that block in virtual time."""

import queue
from collections import OrderedDict, deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Generic, TypeVar

from ..errors import Timeout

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

    def wait_for(
        self, ready: Callable[[], object], what: object, timeout: float | None = None, error: type[Timeout] = Timeout
    ) -> None:
        """Park until ready() holds, which is checked at each notification. Raises `error` at the timeout."""
        scheduler = self._scheduler
        deadline_ns = scheduler.deadline(timeout)
        while not ready():
            if deadline_ns is not None and scheduler.now_ns >= deadline_ns:
                raise error(str(scheduler.timed_out(what, timeout)))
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


class _StillEmpty(Timeout, queue.Empty):
    pass


class _StillFull(Timeout, queue.Full):
    pass


class Queue(Generic[T]):
    """queue.Queue in virtual time. A wait that times out raises an Empty or a Full that is also a Timeout."""

    def __init__(self, scheduler: "Scheduler", name: str, maxsize: int = 0) -> None:
        self.name = name
        self.maxsize = maxsize
        self._items: deque[T] = deque()
        self._unfinished = 0
        self._changed = Condition(scheduler)
        self._finished = Condition(scheduler)

    def qsize(self) -> int:
        return len(self._items)

    __len__ = qsize

    def __bool__(self) -> bool:
        """True even when empty, so that `given or default` keeps the queue that it was given."""
        return True

    def empty(self) -> bool:
        return not self._items

    def full(self) -> bool:
        return 0 < self.maxsize <= len(self._items)

    def put(self, item: T, block: bool = True, timeout: float | None = None) -> None:
        if _blocks(block):
            self._changed.wait_for(lambda: not self.full(), f"room in {self.name}", timeout, _StillFull)
        elif self.full():
            raise queue.Full
        self._items.append(item)
        self._unfinished += 1
        self._changed.notify_all()

    def get(self, block: bool = True, timeout: float | None = None) -> T:
        if _blocks(block):
            self._changed.wait_for(self.qsize, f"an item from {self.name}", timeout, _StillEmpty)
        elif self.empty():
            raise queue.Empty
        self._changed.notify_all()
        return self._items.popleft()

    def put_nowait(self, item: T) -> None:
        self.put(item, block=False)

    def get_nowait(self) -> T:
        return self.get(block=False)

    def task_done(self) -> None:
        if not self._unfinished:
            raise ValueError(f"task_done() was called more often than items were put in {self.name}")
        self._unfinished -= 1
        if not self._unfinished:
            self._finished.notify_all()

    def join(self) -> None:
        self._finished.wait_for(lambda: not self._unfinished, f"task_done() for each item of {self.name}")


def _blocks(block: object) -> bool:
    """A timeout that was given in block's place would otherwise mean "for ever"."""
    if not isinstance(block, bool):
        raise TypeError(f"block must be True or False, not {block!r}: give a timeout as timeout=SECONDS")
    return block
