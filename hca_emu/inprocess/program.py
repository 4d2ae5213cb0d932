"""A task that calls libibverbs: its thread, its host, and what it could not be told through an errno."""

import functools
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn, TypeVar

from ..core.host import KernelHost
from ..sim import Task
from ..sim.baton import ThreadStack

if TYPE_CHECKING:
    from .guest import Guest

T = TypeVar("T")


class _ThisThread(threading.local):
    program: "Program | None" = None
    ignored_errors = 0


this_thread = _ThisThread()


def running_program() -> "Program | None":
    return this_thread.program


class Program:
    """An exception cannot cross C code. It is kept in `error`, verbs fail with EIO, and the task ends with it."""

    task: Task[object]
    stack: ThreadStack

    def __init__(self, guest: "Guest", host: KernelHost) -> None:
        self.guest = guest
        self.host = host
        self.error: BaseException | None = None
        self.in_own_code = False  # as opposed to ours, where it cannot be stuck
        self.lost = False  # its task was ended without it, and its thread may still be running
        self.ending = threading.Lock()  # held to end the task from outside
        self.progress = 0  # calls that got somewhere
        self.fruitless_requests = 0  # in a row
        self.stall: tuple[object, int] = None, 0  # what the watchdog last found, and how often in a row
        self.looks_since_stop: int | None = None

    def start(self, function: Callable[[], T], name: str, daemon: bool) -> Task[T]:
        self.stack = ThreadStack(self.guest.baton, name)
        try:
            self.task = task = self.guest.scheduler.spawn(functools.partial(self._run, function), name, daemon=daemon)
        except BaseException:
            self.stack.discard()
            raise
        self.stack.body, task.stack = task.stack.body, self.stack
        return task

    def _run(self, function: Callable[[], T]) -> T:
        this_thread.program = self.guest.programs[self.task] = self
        try:
            try:
                self.in_own_code = True
                result = function()
            finally:
                with self.ending:
                    self.in_own_code = False
                    self.guest.programs.pop(self.task, None)
        except BaseException as raised:
            if self.error is not None and self.error is not raised:
                raise self._take_error() from raised
            if isinstance(raised, Exception) and not self.lost:
                self._explain(raised)
            raise
        if self.error is not None:
            raise self._take_error()
        return result

    def _take_error(self) -> BaseException:
        """Keeping it would tie its frames, and the verbs objects in them, into a cycle."""
        error, self.error = self.error, None
        assert error is not None
        return error

    def _explain(self, error: Exception) -> None:
        self.guest.scheduler.take_reports()
        for text in self.guest.explanations.latest:
            error.add_note(f"Earlier: {text}")

    def note_progress(self) -> None:
        self.progress += 1
        self.fruitless_requests = self.task.empty_polls = 0

    def fail(self, error: BaseException) -> None:
        self.error = self.error or error

    def give_up(self) -> None:
        """End the task, whatever its thread is doing."""
        self.lost = True
        del self.guest.programs[self.task]
        self.task.end(self.error)
        self.guest.baton.hand_to(None)

    def exit(self, error: Exception | None) -> NoReturn:
        """Its C code meant to end the process. If that is its answer to being told to stop, it is no failure."""
        with self.ending:
            self.in_own_code = False
        if error is not None and self.error is None and not self.lost:
            self._explain(error)
            self.error = error
        self.park_for_good()

    def park_for_good(self) -> NoReturn:
        if not self.lost:
            self.give_up()
        block_for_good()


def block_for_good() -> NoReturn:
    while True:
        threading.Event().wait()
