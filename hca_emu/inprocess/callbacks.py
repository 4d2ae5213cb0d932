"""What the shim calls, on whichever thread calls it. No exception may leave from here."""

import errno
import gc
import sys
import threading
from collections.abc import Callable
from types import TracebackType
from typing import Any, TypeVar

from .._engine import ClosedError
from .._engine.raw import ffi
from ..errors import NeedsLiveFabric
from ..uapi.schema import Reply, ShimRequest, parse_request, refused
from ..verbs import CompletionQueue
from .guest import Guest, named_ids
from .program import Program, block_for_good, this_thread
from .waits import idle_after_empty_poll, let_others_run

T = TypeVar("T")

# pyverbs destroys objects whenever Python frees them, so these never let another task run, and never fail for long.
_DESTRUCTIONS = ("destroy", "close_device")
# A loop of these may be waiting for the answer to change.
_QUESTIONS = ("query_", "describe_device", "open_device", "close_device")
_FREE_QUESTIONS = 64
_WAITS = ("yield_task", "await_", "data_call")
_TOLERATED_ERRORS = 1000
_FAILED = refused(errno.EIO)
_NO_HOST = refused(
    errno.ENODEV,
    "only code that runs on a host has devices: call it through host.spawn() or host.run(). "
    "Threads that it starts itself have none, and need the live_fabric fixture.",
)

_collecting = False


def _note_collection(phase: str, info: object) -> None:
    global _collecting
    _collecting = phase == "start"


gc.callbacks.append(_note_collection)


def _fail(guest: Guest, error: BaseException) -> None:
    """Tell the task that is running, or else the main flow."""
    (guest.programs.get(guest.scheduler.current) or guest).fail(error)


def _count_ignored_error() -> None:
    """A thread that goes on calling after it was told to stop is stopped."""
    this_thread.ignored_errors += 1
    if this_thread.ignored_errors > _TOLERATED_ERRORS and not _collecting:
        if this_thread.program is not None:
            this_thread.program.park_for_good()
        if threading.current_thread() is not threading.main_thread():
            block_for_good()


def _admit(guest: Guest) -> bool:
    if guest.baton.is_held_here():
        EMBEDDER.hooked, EMBEDDER.traced = bool(guest.fabric.hooks.calls), guest.fabric.trace.recorder is not None
        return True
    program = this_thread.program
    if not _collecting and (program is None or not program.lost):
        why = "it is not the task whose turn it is, and the operating system decides when it runs"
        _fail(guest, NeedsLiveFabric(f"take a verb from thread {threading.current_thread().name}", why))
    _count_ignored_error()
    return False


def _own_turn(guest: Guest) -> Program | None:
    """The caller's program, if other tasks may run before the call returns."""
    program = this_thread.program
    if program is None or program.guest is not guest or not program.in_own_code:
        return None
    return None if _collecting or program.task.parked or guest.scheduler.in_callback else program


def _in_turn(program: Program, work: Callable[..., T], *args: Any) -> T | None:
    """None if the program has been told to stop."""
    program.in_own_code = False
    try:
        if program.error is None:
            if "asyncio" in sys.modules and sys.modules["asyncio"]._get_running_loop():
                raise NeedsLiveFabric("use verbs under asyncio", "its loop waits for real descriptors, in real time")
            program.guest.collect_if_due()
            return work(*args)
        _count_ignored_error()
    except BaseException as error:
        program.fail(error)
    finally:
        program.in_own_code = True
    return None


def _at_once(guest: Guest, request: ShimRequest) -> Reply:
    scheduler = guest.scheduler
    was_in_callback, scheduler.in_callback = scheduler.in_callback, True
    try:
        if request.name.startswith("await_") and request.fields["blocking"]:
            raise RuntimeError("only code that runs on a host can wait for an event: use host.spawn() or host.run()")
        return guest.dispatch(request)
    except BaseException as error:
        _fail(guest, error)
        return _FAILED
    finally:
        scheduler.in_callback = was_in_callback


def _serve(program: Program, request: ShimRequest) -> Reply:
    if request.name.startswith(_WAITS):
        return program.guest.answer_in_turn(request)
    if program.fruitless_requests > _FREE_QUESTIONS:
        let_others_run(program.guest.scheduler, f"another answer to {request.name}")
    reply = program.guest.answer_in_turn(request)
    if request.name.startswith(_QUESTIONS) or reply.status:
        program.fruitless_requests += 1
    else:
        program.note_progress()
    return reply


def _addressee(request: ShimRequest) -> Guest | None:
    program = this_thread.program
    if program is not None and not request.name.startswith(_DESTRUCTIONS):
        return program.guest
    return next(filter(None, map(Guest.holding, named_ids(request))), None)


def _reply_to(request: ShimRequest) -> Reply:
    guest = _addressee(request)
    if guest is None:
        for other in list(Guest.open.values()):
            _admit(other)
        return _NO_HOST if request.name.startswith(("describe_device", "use_rdma_cm")) else _FAILED
    if not _admit(guest):
        return _FAILED
    guest.calls += 1
    program = _own_turn(guest)
    with guest.called_from(request.stack):
        if program is None or request.name.startswith(_DESTRUCTIONS):
            reply = _at_once(guest, request)
            if program is not None and request.name.startswith("destroy") and not reply.status:
                program.note_progress()
            return reply
        return _in_turn(program, _serve, program, request) or _FAILED


def _answer(text: Any, length: Any, fds: Any, fd_count: Any) -> int:
    reply = _reply_to(parse_request(ffi.unpack(text, length[0]), ffi.unpack(fds, fd_count[0])))
    data = reply.encode()
    ffi.memmove(text, data, len(data))
    length[0], fd_count[0] = len(data), len(reply.fds)
    fds[0 : len(reply.fds)] = reply.fds
    return 0


def _exists(number: int) -> bool:
    return Guest.holding(number) is not None


def _actor_for(number: int) -> Any:
    guest = Guest.holding(number)
    return guest.fabric.engine.actor if guest is not None and _admit(guest) else ffi.NULL


def _polled(number: int, found: bool) -> int:
    guest = Guest.holding(number)
    if guest is None:
        return errno.EINVAL
    guest.calls += 1
    program = _own_turn(guest)
    if program is None:
        return 0 if found else guest.poll_without_waiting()
    if found and program.error is None:
        program.note_progress()
        return 0
    code = _in_turn(program, _idle, guest.objects[number])
    return errno.EIO if code is None else code


def _idle(cq: CompletionQueue) -> int:
    try:
        idle_after_empty_poll(cq)
    except ClosedError:
        return errno.EINVAL
    return 0


def _end_task(has_failed: bool, how: Any) -> int:
    if program := this_thread.program:
        text = ffi.string(how).decode(errors="replace")
        program.exit(RuntimeError(f"task {program.task.name} {text}") if has_failed else None)
    return 0


def _keep(kind: type[BaseException], error: BaseException, traceback: TracebackType) -> None:
    """For what arrives between two lines, as Ctrl-C does."""
    if this_thread.program is not None:
        this_thread.program.fail(error)
    elif guests := list(Guest.open.values()):
        guests[-1].fail(error)


_FIELDS = dict(ffi.typeof("struct hca_embedder").fields)
_CALLBACKS = {
    name: ffi.callback(_FIELDS[name].type, function, error=failure, onerror=_keep)
    for name, function, failure in (
        ("answer", _answer, errno.EIO),
        ("exists", _exists, True),
        ("actor_for", _actor_for, ffi.NULL),
        ("polled", _polled, errno.EIO),
        ("end_task", _end_task, errno.EINTR),
    )
}
EMBEDDER = ffi.new("struct hca_embedder *", _CALLBACKS)
