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
    """A flag that tasks can wait for, like `threading.Event`. `Fabric.event` makes one."""

    def __init__(self, scheduler: "Scheduler", name: str) -> None:
        self.name = name
        self._set = False
        self._changed = Condition(scheduler)

    def is_set(self) -> bool:
        """Return whether the flag is set."""
        return self._set

    def set(self) -> None:
        """Set the flag, and wake the tasks that wait for it."""
        self._set = True
        self._changed.notify_all()

    def clear(self) -> None:
        """Clear the flag."""
        self._set = False

    def wait(self, timeout: float | None = None) -> None:
        """Block until the flag is set. Unlike `threading.Event`, this raises `Timeout` after `timeout` seconds."""
        self._changed.wait_for(self.is_set, f"{self.name} to be set", timeout)


class Lock:
    """A mutex for tasks, granted in the order of asking. `Fabric.lock` makes one. It is also a context manager."""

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
        """Return whether a task holds the lock."""
        return bool(self._line)

    def acquire(self, timeout: float | None = None) -> None:
        """Block until the calling task holds the lock.

        Raises:
            Timeout: It was not granted within `timeout` seconds.
            RuntimeError: The task holds it already.
        """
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
        """Pass the lock to the task that has waited longest.

        Raises:
            RuntimeError: The calling task does not hold it.
        """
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
    """A `queue.Queue` for tasks. `Fabric.queue` makes one.

    A wait that times out raises a `queue.Empty` or a `queue.Full` that is also a `Timeout`.
    """

    def __init__(self, scheduler: "Scheduler", name: str, maxsize: int = 0) -> None:
        self.name = name
        self.maxsize = maxsize
        self._items: deque[T] = deque()
        self._unfinished = 0
        self._changed = Condition(scheduler)
        self._finished = Condition(scheduler)

    def qsize(self) -> int:
        """Return the number of items."""
        return len(self._items)

    __len__ = qsize

    def __bool__(self) -> bool:
        """True even when empty, so that `given or default` keeps the queue that it was given."""
        return True

    def empty(self) -> bool:
        """Return whether there are no items."""
        return not self._items

    def full(self) -> bool:
        """Return whether there are `maxsize` items. A queue whose `maxsize` is 0 is never full."""
        return 0 < self.maxsize <= len(self._items)

    def put(self, item: T, block: bool = True, timeout: float | None = None) -> None:
        """Add an item, waiting for room unless `block` is false. If there is no room, raise `queue.Full`."""
        if _blocks(block):
            self._changed.wait_for(lambda: not self.full(), f"room in {self.name}", timeout, _StillFull)
        elif self.full():
            raise queue.Full
        self._items.append(item)
        self._unfinished += 1
        self._changed.notify_all()

    def get(self, block: bool = True, timeout: float | None = None) -> T:
        """Remove and return the oldest item, waiting for one unless `block` is false.

        If there is none, raise `queue.Empty`.
        """
        if _blocks(block):
            self._changed.wait_for(self.qsize, f"an item from {self.name}", timeout, _StillEmpty)
        elif self.empty():
            raise queue.Empty
        self._changed.notify_all()
        return self._items.popleft()

    def put_nowait(self, item: T) -> None:
        """Add an item, or raise `queue.Full`."""
        self.put(item, block=False)

    def get_nowait(self) -> T:
        """Remove and return the oldest item, or raise `queue.Empty`."""
        return self.get(block=False)

    def task_done(self) -> None:
        """Say that one item has been dealt with. More calls than there were items raise `ValueError`."""
        if not self._unfinished:
            raise ValueError(f"task_done() was called more often than items were put in {self.name}")
        self._unfinished -= 1
        if not self._unfinished:
            self._finished.notify_all()

    def join(self) -> None:
        """Block until `task_done` has been called for every item."""
        self._finished.wait_for(lambda: not self._unfinished, f"task_done() for each item of {self.name}")


def _blocks(block: object) -> bool:
    """A timeout that was given in block's place would otherwise mean "for ever"."""
    if not isinstance(block, bool):
        raise TypeError(f"block must be True or False, not {block!r}: give a timeout as timeout=SECONDS")
    return block
