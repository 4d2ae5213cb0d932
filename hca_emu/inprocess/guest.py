"""A simulated fabric's side of the code that runs on it through the shim."""

import errno
import gc
import itertools
import os
from collections import deque
from collections.abc import Callable
from typing import ClassVar, NoReturn, TypeVar

from .._engine.raw import lib
from ..core.fabric import CoreFabric
from ..core.host import KernelHost
from ..errors import Refusal, Timeout
from ..sim import Task
from ..sim.baton import Baton
from ..uapi.explanations import Explanations
from ..uapi.schema import ObjectId, Reply, ShimRequest, refused
from ..uapi.session import Kernel, Session
from ..verbs import Context, Resource
from .program import Program, running_program
from .watchdog import Watchdog

T = TypeVar("T")

_HANDLE_BITS = 40  # an id is a handle, under a number that no other fabric of this process has had
_IDLE_POLLS = 20_000
_CALLS_PER_COLLECTION = 100_000
_CALLS_PER_OBJECT = 20  # more, since a collection costs more with every object


def named_ids(request: ShimRequest) -> list[int]:
    return [value for value in request.fields.values() if value and isinstance(value, ObjectId)]


class _RecentExplanations(Explanations):
    """Keeps the latest, for the exception of a task that fails."""

    def __init__(self) -> None:
        super().__init__(streaming=False)
        self.latest: deque[str] = deque(maxlen=4)

    def add(self, text: str) -> None:
        if text not in self.latest:
            self.latest.append(text)


class _InProcessKernel(Kernel):
    """Nothing is lent to the engine, which wakes tasks itself."""

    def host(self, name: str) -> KernelHost:
        program = running_program()
        assert program is not None
        return program.host

    def lend_fd(self, kind: int, number: int, fd: int) -> None:
        self.lent_fds[kind, number] = fd

    def withdraw_fd(self, kind: int, number: int) -> None:
        os.close(self.lent_fds.pop((kind, number)))


class Guest(Session):
    """All the tasks of a fabric share one, as they share an address space."""

    # What ends a wait early is not for the program to handle.
    passed_on = (Timeout,)
    open: ClassVar[dict[int, "Guest"]] = {}  # by number
    _numbers = itertools.count(1)
    _gc_was_enabled: ClassVar[bool] = False

    def __init__(self, fabric: CoreFabric) -> None:
        self.explanations = _RecentExplanations()
        super().__init__(_InProcessKernel(fabric, self.explanations), os.getpid())
        self.fabric, self.scheduler = fabric, fabric.scheduler
        self.space = lib.HCA_INPROCESS_SPACE
        self.first_id = next(self._numbers) << _HANDLE_BITS
        self.programs: dict[Task[object], Program] = {}  # those that have not ended
        watchdog = Watchdog(self)
        self.baton = Baton(fabric.engine, watchdog.look, watchdog.interrupted)
        self.calls = self._destroyed = 0
        self._idle_polls = 0, 0  # when, and how many
        self._failures: list[BaseException] = []
        fabric.on_explanation = fabric.on_explanation or self.explanations.add
        fabric.closers.append(self.close)
        # pyverbs destroys what is collected, and when the collector runs depends on the whole process's past.
        if not self.open:
            Guest._gc_was_enabled = gc.isenabled()
            gc.disable()
        self.open[self.first_id >> _HANDLE_BITS] = self

    def __str__(self) -> str:
        return self.scheduler.current.name

    @classmethod
    def of(cls, fabric: CoreFabric) -> "Guest":
        return next((guest for guest in cls.open.values() if guest.fabric is fabric), None) or cls(fabric)

    @classmethod
    def holding(cls, number: int) -> "Guest | None":
        guest = cls.open.get(number >> _HANDLE_BITS)
        return guest if guest is not None and number in guest.objects else None

    def spawn(self, host: KernelHost, function: Callable[[], T], name: str, daemon: bool) -> Task[T]:
        if host not in self.processes:
            self.processes[host] = host.add_process("python", space=self.space)
        return Program(self, host).start(function, name, daemon)

    def refuse_unknown(self, verb: str, name: str) -> NoReturn:
        why = f"its {name} was destroyed, or belongs to another fabric"
        raise Refusal(f"answer {verb}", why, "create objects anew for each fabric", errno=errno.EINVAL)

    def fail(self, error: BaseException) -> None:
        """Raise `error` in the main flow, when it next waits or at the latest when it closes the fabric."""
        if not any(failure in self.scheduler.main.interrupts for failure in self._failures):
            self._failures = [error]
            self.scheduler.interrupt(self.scheduler.main, error)

    def answer_in_turn(self, request: ShimRequest) -> Reply:
        """The shim must not go on with an object that another task destroyed meanwhile."""
        destroyed = self._destroyed
        reply = self.dispatch(request)
        if destroyed != self._destroyed and any(number not in self.objects for number in named_ids(request)):
            return refused(errno.EINVAL)
        return reply

    def forget(self, gone: Context | Resource) -> None:
        super().forget(gone)
        self._destroyed += 1

    def poll_without_waiting(self) -> int:
        """An empty poll outside a host's task. Nothing can happen between two of them."""
        now_ns = self.scheduler.now_ns
        self._idle_polls = now_ns, self._idle_polls[1] + 1 if self._idle_polls[0] == now_ns else 0
        if self._idle_polls[1] < _IDLE_POLLS:
            return 0
        self.fail(RuntimeError("only code that runs on a host can wait by polling: use host.spawn() or host.run()"))
        return errno.EDEADLK

    def collect_if_due(self) -> None:
        if self.calls > _CALLS_PER_COLLECTION + _CALLS_PER_OBJECT * len(self.objects):
            self.calls = 0
            gc.collect()

    def close(self) -> None:
        """The fabric is closing, and takes the objects with it. Their owners may still destroy their own sides."""
        del self.open[self.first_id >> _HANDLE_BITS]
        if not self.open and self._gc_was_enabled:
            gc.enable()
        self.objects.clear()
        while self.event_files:
            self.event_files.popitem()[1].close()
        while self.kernel.lent_fds:
            os.close(self.kernel.lent_fds.popitem()[1])
        for failure in self._failures:
            if failure in self.scheduler.main.interrupts:
                raise failure
