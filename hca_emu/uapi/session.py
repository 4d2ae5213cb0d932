"""The kernel's side of one process: what it holds, and the answers to its requests. It knows nothing of sockets."""

import contextlib
import errno
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from types import UnionType
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, Protocol, TypeGuard, TypeVar

from ..core.fabric import CoreFabric
from ..core.host import KernelHost
from ..errors import Postponed, Refusal, Timeout
from ..errors.causes import listed
from ..host import Process
from ..trace.callers import Site
from ..trace.callsites import CallSite
from ..verbs import CompletionChannel, Context, Resource
from .async_file import EventFile
from .explanations import Explanations
from .schema import FD_CHANNEL, FD_MEMORY, ObjectId, Reply, ShimRequest, declaration, malformed, parse_request, refused

if TYPE_CHECKING:
    from .files.table import Files

Function = TypeVar("Function", bound=Callable[..., Reply | None])

_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


class _Handler(NamedTuple):
    function: Callable[..., Reply | None]
    objects: dict[str, type]  # the class of each field that holds an id
    required: list[str]  # the objects and the descriptor that it cannot do without


_HANDLERS: dict[str, _Handler] = {}


def handles(function: Function) -> Function:
    """Answer the request of the function's name. After the session, its parameters must be the schema's fields.

    An id arrives as the process's object, of the class that the parameter has. `| None` allows 0, or no descriptor.
    A handler whose reply has no fields returns None.
    """
    declared = declaration(function.__name__).types
    hints = {name: hint for name, hint in function.__annotations__.items() if name not in ("session", "return")}
    types = {name: hint.__args__[0] if isinstance(hint, UnionType) else hint for name, hint in hints.items()}
    objects = {name: kind for name, kind in types.items() if kind is Context or Resource in kind.__mro__}
    taken = types | dict.fromkeys(objects, ObjectId)
    if differing := {name for name, _ in taken.items() ^ declared.items()}:
        raise TypeError(f"{function.__name__} and its schema differ in {listed(sorted(differing))}")
    required = [name for name in (*objects, "fd") if name in hints and not isinstance(hints[name], UnionType)]
    _HANDLERS[function.__name__] = _Handler(function, objects, required)
    return function


@functools.cache
def _handlers() -> dict[str, _Handler]:
    from . import handlers  # noqa: F401  (importing them registers them)

    return _HANDLERS


def _is_for_the_program(error: Exception) -> TypeGuard[OSError]:
    """A kernel runs out of descriptors and memory too. Any other failure of a system call of ours is our own."""
    return isinstance(error, Refusal | Timeout) or (isinstance(error, OSError) and error.errno in _SHORTAGES)


def _site(stack: str, around: CallSite | None = None) -> Site:
    from ..trace.backtraces import Backtrace

    return Backtrace(stack, around)


class Poller(Protocol):
    """An event loop, which calls back while a descriptor is readable."""

    def watch(self, fd: int, callback: Callable[[], None]) -> None: ...
    def unwatch(self, fd: int) -> None: ...


class Kernel:
    """What the sessions of a run share."""

    # Device files need both of these, which only a supervisor sets.
    poller: Poller
    directory: str

    def __init__(self, fabric: CoreFabric, explanations: Explanations) -> None:
        self.fabric = fabric
        self.explanations = explanations
        self.sessions: dict[Session, None] = {}  # those that have joined the fabric
        self.lent_fds: dict[tuple[int, int], int] = {}  # by enum hca_fd_kind and id
        self.asking: Session | None = None  # whose request is being answered
        self.on_leave: list[Callable[[Session], None]] = []  # called while the session still has its address space
        self.device_was_opened = False
        self.device_was_inspected = False  # its GUID or its sysfs attributes were read
        fabric.trace.callers.has_programs = True
        fabric.trace.callers.read_stack = lambda stack: _site(os.fsdecode(stack))

    @functools.cached_property
    def files(self) -> "Files":
        from .files.table import Files

        return Files(self.poller, self.directory)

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
        self.fabric.engine.set_fd(kind, number, fd)

    def withdraw_fd(self, kind: int, number: int) -> None:
        if (kind, number) in self.lent_fds:
            self.fabric.engine.set_fd(kind, number, -1)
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
        try:
            request = parse_request(data, fds)
        except Refusal as refusal:
            return self._refuse(refusal)
        self.stack = request.stack
        kernel.asking, kernel.fabric.hooks.may_postpone = self, not request.resumed
        try:
            with self.called_from(self.stack):
                return self.dispatch(request)
        finally:
            kernel.asking, kernel.fabric.hooks.may_postpone = None, False

    @contextlib.contextmanager
    def called_from(self, stack: str) -> Iterator[None]:
        """Findings and the trace take their call site from here."""
        task, callers = self.kernel.fabric.scheduler.current, self.kernel.fabric.trace.callers
        callers.requests[task] = _site(stack, callers.python_line()) if stack else None
        try:
            yield
        finally:
            callers.requests.pop(task, None)

    def dispatch(self, request: ShimRequest) -> Reply:
        name, fields = request.name, dict(request.fields)
        try:
            if (handler := _handlers().get(name)) is None:
                raise malformed(f"nothing here answers {name}")
            for field, kind in handler.objects.items():
                fields[field] = self._find(name, field, fields[field], kind)
            for field in handler.required:
                if fields[field] is None:
                    raise malformed(f"{name} cannot take {field} as NULL")
            reply = handler.function(self, **fields) or Reply()
            return reply if reply.status else reply._replace(payload=declaration(name).pack_reply(reply.fields))
        except Postponed as postponed:
            return Reply(status=max(round(postponed.seconds * 1e9), 1))
        except self.passed_on:
            raise
        except Exception as error:
            if not _is_for_the_program(error):
                error.add_note(f"Raised while answering {name} for {self}.")
                raise
            return self._refuse(error, _on_device(fields), explain=name != "control")

    def _refuse(self, error: OSError, where: str = "", explain: bool = True) -> Reply:
        if explain and error.errno != errno.ENODEV:  # `hca-emu ctl` prints its own, and the shim prints ENODEV's
            self.kernel.explanations.add(f"{self}{where}: {error}")
        return refused(error.errno or errno.EIO, str(error))

    def process_on(self, host: KernelHost) -> Process:
        self.kernel.device_was_opened = True
        if host not in self.processes:
            self.processes[host] = host.add_process(self.name, pid=self.pid)
        self.processes[host].space = self.space  # which it may have got since
        return self.processes[host]

    def _find(self, verb: str, name: str, number: int, kind: type) -> Context | Resource | None:
        found = self.objects.get(number)
        if number and found is None:
            self.refuse_unknown(verb, name)
        if number and not isinstance(found, kind):
            raise malformed(f"{verb} cannot take {name} as {found!r}")
        return found

    def refuse_unknown(self, verb: str, name: str) -> NoReturn:
        why = f"its {name} was destroyed, or belongs to the process that this one was forked from"
        raise Refusal(f"answer {verb}", why, "create objects in the process that uses them")

    def id_of(self, held: Context | Resource) -> int:
        return self.first_id + held.handle

    def adopt(self, made: Context | Resource, **fields: object) -> dict[str, object]:
        """Enter an object in the process's table. Returns `fields` with the names that the shim knows it by."""
        self.objects[self.id_of(made)] = made
        return {"id": self.id_of(made), "ref": getattr(made, "ref", 0), **fields}

    def forget(self, gone: Context | Resource) -> None:
        del self.objects[self.id_of(gone)]
        if isinstance(gone, CompletionChannel):
            self.kernel.withdraw_fd(FD_CHANNEL, gone.id)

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
            for callback in self.kernel.on_leave:
                callback(self)
            self.kernel.withdraw_fd(FD_MEMORY, self.space)
            self.kernel.fabric.engine.destroy_space(self.space)
            del self.kernel.sessions[self]


def _program_name(pid: int) -> str:
    try:
        with open(f"/proc/{pid}/comm", errors="replace") as comm:
            return comm.read().strip()
    except OSError:
        return "process"


def _on_device(fields: dict[str, Any]) -> str:
    return next((f" on {value.device}" for value in fields.values() if isinstance(value, Context | Resource)), "")
