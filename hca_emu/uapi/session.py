"""The kernel's side of one process: what it holds, and the answers to its requests. It knows nothing of sockets."""

import contextlib
import errno
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, TypeGuard, TypeVar

from .._engine import lib
from ..core.host import KernelHost
from ..errors import Postponed, Refusal, Timeout
from ..errors.causes import listed
from ..fabric import Fabric
from ..host import Process
from ..runner.waits import Waits
from ..trace.callers import Site
from ..trace.callsites import CallSite
from ..verbs import (
    BaseQP,
    CompletionChannel,
    CompletionQueue,
    Context,
    DeviceMemory,
    MemoryRegion,
    ProtectionDomain,
    Resource,
    SharedReceiveQueue,
    ThreadDomain,
    XRCDomain,
)
from .arguments import call_with, malformed
from .async_file import EventFile
from .explanations import Explanations
from .messages import Reply, ShimRequest, parse_request, split_preamble

if TYPE_CHECKING:
    from ..runner.loop import Loop
    from .files.table import Files

Handler = TypeVar("Handler", bound=Callable[..., Reply])

_HANDLERS: dict[str, Callable[..., Reply]] = {}
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)

# Fields of these names hold ids, and reach a handler as the process's objects. An id of 0 is None.
OBJECT_FIELDS: dict[str, type[Context] | type[Resource]] = {
    "context": Context,
    "target": Resource,
    "pd": ProtectionDomain,
    "parent": ProtectionDomain,
    "td": ThreadDomain,
    "xrcd": XRCDomain,
    "mr": MemoryRegion,
    "dm": DeviceMemory,
    "channel": CompletionChannel,
    "cq": CompletionQueue,
    "send_cq": CompletionQueue,
    "recv_cq": CompletionQueue,
    "srq": SharedReceiveQueue,
    "qp": BaseQP,
}


def handles(function: Handler) -> Handler:
    """Answer the request of the function's name. It gets the session, the fields, and any `body` or borrowed `fd`."""
    _HANDLERS[function.__name__] = function
    return function


@functools.cache
def _handlers() -> dict[str, Callable[..., Reply]]:
    from . import handlers  # noqa: F401  (importing them registers them)

    return _HANDLERS


def _parse(data: bytes) -> ShimRequest:
    try:
        request = parse_request(data)
    except ValueError as error:
        raise malformed(str(error)) from None
    if request.verb not in _handlers():
        raise malformed(f"there is no request {request.verb!r}")
    return request


def _is_for_the_program(error: Exception) -> TypeGuard[OSError]:
    """A kernel runs out of descriptors and memory too. Any other failure of a system call of ours is our own."""
    return isinstance(error, Refusal | Timeout) or (isinstance(error, OSError) and error.errno in _SHORTAGES)


def _site(stack: str, around: CallSite | None = None) -> Site:
    from ..trace.backtraces import Backtrace

    return Backtrace(stack, around)


class Kernel:
    """What the sessions of a run share."""

    home: "tuple[Loop, str]"  # only under a supervisor: its loop, and the run's directory

    def __init__(self, fabric: Fabric, explanations: Explanations) -> None:
        self.fabric = fabric
        self.explanations = explanations
        self.sessions: dict[Session, None] = {}  # those that have joined the fabric
        self.lent_fds: dict[tuple[int, int], int] = {}  # by enum hca_fd_kind and id
        self.asking: Session | None = None  # whose request is being answered
        self.device_was_opened = False
        self.device_was_inspected = False  # its GUID or its sysfs attributes were read
        fabric.trace.callers.has_programs = True
        fabric.trace.callers.read_stack = lambda stack: _site(os.fsdecode(stack))
        if fabric.engine.shared:  # its hook would slow a simulation's data verbs
            self.waits = Waits(self)

    @functools.cached_property
    def files(self) -> "Files":
        from .files.table import Files

        return Files(*self.home)

    def host(self, name: str) -> KernelHost:
        hosts = self.fabric.hosts
        if host := hosts.get(name or next(iter(hosts))):
            return host
        names = list(hosts)
        known = listed(names) if len(names) <= 4 else f"{names[0]} to {names[-1]}"
        why = f"there is no host {name!r} in this run, which has {known}"
        raise Refusal("find a host", why, "name one of those, or ask for more with --hosts", errno=errno.ENODEV)

    def lend_fd(self, kind: int, number: int, fd: int) -> None:
        """Keep `fd` for the engine, here and in each process that asks for it."""
        self.lent_fds[kind, number] = fd
        lib.hca_live_set_fd(self.fabric.engine.actor, kind, number, fd)

    def withdraw_fd(self, kind: int, number: int) -> None:
        if (kind, number) in self.lent_fds:
            lib.hca_live_set_fd(self.fabric.engine.actor, kind, number, -1)
            os.close(self.lent_fds.pop((kind, number)))


class Session:
    passed_on: tuple[type[Exception], ...] = ()  # what answer() raises, though it could be an errno
    first_id = 0

    def __init__(self, kernel: Kernel, pid: int) -> None:
        self.kernel = kernel
        self.pid = pid
        self.name = _program_name(pid)
        self.stack = ""  # of its latest request, if that carried one
        self.space = 0  # until it joins the fabric
        self.processes: dict[KernelHost, Process] = {}  # one program may open devices of several hosts
        self.event_files: dict[Context, EventFile] = {}
        self.objects: dict[int, Context | Resource] = {}

    def __str__(self) -> str:
        return f"{self.name}[{self.pid}]"

    def answer(self, data: bytes, fds: Sequence[int]) -> Reply:
        kernel = self.kernel
        resumed, self.stack, request = split_preamble(data)
        kernel.asking, kernel.fabric.hooks.may_postpone = self, not resumed
        try:
            with self.called_from(self.stack):
                return self._answer(request, fds)
        finally:
            kernel.asking, kernel.fabric.hooks.may_postpone = None, False

    @contextlib.contextmanager
    def called_from(self, stack: str) -> Iterator[None]:
        """Findings and the trace take their place from here."""
        task, callers = self.kernel.fabric.scheduler.current, self.kernel.fabric.trace.callers
        callers.requests[task] = _site(stack, callers.python_line()) if stack else None
        try:
            yield
        finally:
            callers.requests.pop(task, None)

    def _answer(self, data: bytes, fds: Sequence[int]) -> Reply:
        verb = "a request"
        fields: dict[str, Any] = {}
        try:
            verb, fields, body = _parse(data)
            for name in fields.keys() & OBJECT_FIELDS.keys():
                fields[name] = self._find(verb, name, fields[name])
            if body:
                fields["body"] = body
            if fds:
                fields["fd"] = fds[0]
            return call_with(fields, _handlers()[verb], self)
        except Postponed as postponed:
            return Reply({"pause_ns": max(round(postponed.seconds * 1e9), 1)})
        except self.passed_on:
            raise
        except Exception as error:
            if not _is_for_the_program(error):
                error.add_note(f"Raised while answering {verb} for {self}.")
                raise
            code, words = error.errno or errno.EIO, str(error)
        if code != errno.ENODEV and verb != "control":  # those the caller prints for itself
            self.kernel.explanations.add(f"{self}{_place(fields)}: {words}")
        return Reply({"errno": code}, words)

    def process_on(self, host: KernelHost) -> Process:
        self.kernel.device_was_opened = True
        if host not in self.processes:
            self.processes[host] = host.add_process(self.name, pid=self.pid)
        self.processes[host].space = self.space  # which it may have got since
        return self.processes[host]

    def _find(self, verb: str, name: str, number: object) -> Context | Resource | None:
        if not isinstance(number, int):
            raise malformed(f"its {name} is not an id")
        found = self.objects.get(number)
        if number and not isinstance(found, OBJECT_FIELDS[name]):
            self.refuse_unknown(verb, name)
        return found

    def refuse_unknown(self, verb: str, name: str) -> NoReturn:
        why = f"its {name} was destroyed, or belongs to the process that this one was forked from"
        raise Refusal(f"answer {verb}", why, "create objects in the process that uses them")

    def id_of(self, held: Context | Resource) -> int:
        return self.first_id + held.handle

    def adopt(self, made: Context | Resource, **fields: int) -> dict[str, int]:
        """Enter an object in the process's table. Returns `fields` with the names that the shim knows it by."""
        self.objects[self.id_of(made)] = made
        return {"id": self.id_of(made), "ref": getattr(made, "ref", 0), **fields}

    def forget(self, gone: Context | Resource) -> None:
        del self.objects[self.id_of(gone)]
        if isinstance(gone, CompletionChannel):
            self.kernel.withdraw_fd(lib.HCA_FD_CHANNEL, gone.id)

    def close_context(self, context: Context) -> None:
        held: list[Context | Resource] = [*context.resources, context]
        context.close()
        for gone in held:
            self.forget(gone)
        self.event_files.pop(context).close()

    def close(self) -> None:
        """The process has died or exec'd."""
        for context in reversed(list(self.event_files)):
            self.close_context(context)
        if self.space:
            self.kernel.waits.keep_counts(self)
            self.kernel.withdraw_fd(lib.HCA_FD_MEMORY, self.space)
            lib.hca_space_destroy(self.kernel.fabric.engine.actor, self.space)
            del self.kernel.sessions[self]


def _program_name(pid: int) -> str:
    try:
        with open(f"/proc/{pid}/comm", errors="replace") as comm:
            return comm.read().strip()
    except OSError:
        return "process"


def _place(fields: dict[str, Any]) -> str:
    return next((f" on {value.device}" for value in fields.values() if isinstance(value, Context | Resource)), "")
