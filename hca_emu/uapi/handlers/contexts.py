"""Joining the fabric, opening devices, their events, and destroying things."""

import os

from ..._engine import CHANNEL_HANG_UP, MAX_SPACES
from ..._engine.enums import EventType
from ...core.host import host_of
from ...device import Device
from ...errors import ExhaustedError, Refusal
from ...verbs import AsyncEvent, Call, CompletionChannel, Context, Resource
from ..async_file import EventFile
from ..schema import FD_CHANNEL, FD_MEMORY, Reply
from ..session import Session, handles


@handles
def describe_device(session: Session, host: str, index: int) -> Reply:
    devices = session.kernel.host(host).devices
    if not 0 <= index < len(devices):
        return Reply()
    return Reply({"guid": devices[index].guid, "name": devices[index].name.encode()[:63]})


@handles
def device_inspected(session: Session) -> None:
    session.kernel.device_was_inspected = True


@handles
def join(session: Session, guard: int, fd: int | None) -> Reply:
    """`fd` is the process's /proc/self/mem."""
    kernel, engine = session.kernel, session.kernel.fabric.engine
    if not session.space:
        session.space = engine.create_space(session.pid, guard)
        if not session.space:
            why = f"a run has room for {MAX_SPACES} processes that use verbs at once"
            raise ExhaustedError("open a device", why, "let some of them exit")
        kernel.sessions[session] = None
        if fd is not None:
            kernel.lend_fd(FD_MEMORY, session.space, os.dup(fd))
        else:
            closed = f"{session} could not open /proc/self/mem, so other processes may not reach its memory"
            kernel.explanations.add(f"{closed}.\n  Fix: keep it dumpable (PR_SET_DUMPABLE), and see `hca-emu doctor`.")
    first_id, is_traced = next(kernel.fabric.registry.handles), kernel.fabric.trace.on
    return Reply({"space": session.space, "first_id": first_id, "is_traced": is_traced}, engine.shared_fds())


@handles
def fetch_fd(session: Session, kind: int, number: int) -> Reply:
    fd = session.kernel.lent_fds.get((kind, number))
    return Reply(fds=() if fd is None else (fd,))


@handles
def open_device(session: Session, guid: int) -> Reply:
    nodes = session.kernel.fabric.nodes.values()
    device = next((node for node in nodes if node.guid == guid and isinstance(node, Device)), None)
    if device is None or not session.space:
        raise Refusal("open a device", "it is not one of this run's", "list the devices again")
    context = host_of(device).open(device, process=session.process_on(host_of(device)))
    try:
        events = session.event_files[context] = EventFile(context)
    except OSError:
        context.close()
        raise
    context.on_event = lambda event: _announce(session, context, event)
    return Reply(session.adopt(context, num_comp_vectors=device.profile.num_comp_vectors), fds=[events.fileno()])


def _announce(session: Session, context: Context, event: AsyncEvent) -> None:
    events = session.event_files[context]
    events.announce()
    if event.type is EventType.DEVICE_FATAL and context.device.removed:
        events.hang_up()
        for channel in context.resources:
            if isinstance(channel, CompletionChannel):
                os.eventfd_write(session.kernel.lent_fds[FD_CHANNEL, channel.id], CHANNEL_HANG_UP)


@handles
def close_device(session: Session, context: Context) -> None:
    session.close_context(context)


@handles
def get_async_event(session: Session, context: Context) -> Reply:
    events = session.event_files[context]
    event = Call("get_async_event", context.process, context).make(events.take)
    return Reply({"found": True, "event_type": event.type, "element": events.element_of(event)} if event else {})


@handles
def destroy(session: Session, target: Resource, even_if_removed: bool) -> Reply:
    # A program that is told EIO keeps its side of the object, so the engine's side must stay too.
    if target.device.removed and not even_if_removed and not isinstance(target, CompletionChannel):
        raise target.device.failure(f"close {target}")
    target.registry.auditor.awaits_own_acks = target
    try:
        target.close()
    except Refusal:
        if not target.closed:
            raise
    session.forget(target)
    return Reply({"events_reported": session.event_files[target.context].retire(target)})
