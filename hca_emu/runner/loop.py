"""The supervisor's one thread: it waits for descriptors and for the fabric's next deadline, and for nothing else."""

import contextlib
import os
import select
from collections.abc import Callable

from ..sim import Scheduler


class Loop:
    def __init__(self, scheduler: Scheduler, each_turn: Callable[[], None]) -> None:
        self._each_turn = each_turn
        self._scheduler = scheduler
        self._epoll = select.epoll()
        self._callbacks: dict[int, Callable[[], None]] = {}
        self._endings: set[int] = set()
        self._wakeup_fd = scheduler.engine.supervise()
        self.watch(self._wakeup_fd, self._clear_wakeup)

    def watch(self, fd: int, callback: Callable[[], None], *, is_ending: bool = False) -> None:
        """Call back while `fd` is readable. With `is_ending`, that means that a process has ended."""
        self._epoll.register(fd, select.EPOLLIN)
        self._callbacks[fd] = callback
        if is_ending:
            self._endings.add(fd)

    def unwatch(self, fd: int) -> None:
        self._epoll.unregister(fd)
        del self._callbacks[fd]
        self._endings.discard(fd)

    def _clear_wakeup(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.eventfd_read(self._wakeup_fd)

    def run_until(self, condition: Callable[[], object], seconds: float | None = None) -> None:
        """Or for at most `seconds`."""
        limit = None if seconds is None else self._scheduler.call_later(seconds, lambda: None)
        while True:
            self._scheduler.run_due()
            self._each_turn()
            if condition() or (limit is not None and limit.callback is None):
                return
            ready = self._wait()
            # Endings go first: whoever has seen a process die may count on its objects being gone.
            if len(ready) > 1:
                ready.sort(key=lambda event: not (event[0] in self._endings or event[1] & select.EPOLLHUP))
            for fd, callback in [(fd, self._callbacks[fd]) for fd, _ in ready]:
                if self._callbacks.get(fd) is callback:
                    callback()

    def _wait(self) -> list[tuple[int, int]]:
        deadline_ns = self._scheduler.next_deadline()
        if deadline_ns is None:
            return self._epoll.poll()
        # epoll counts in milliseconds, which is too coarse for the transport's timers.
        select.select([self._epoll], [], [], max(0, deadline_ns - self._scheduler.now_ns) / 1e9)
        return self._epoll.poll(0)
