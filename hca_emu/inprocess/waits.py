"""The requests that take the place of blocking, and what an empty poll does."""

import errno

from ..errors import NeedsLiveFabric, Timeout
from ..sim import Scheduler
from ..uapi.schema import Reply, refused
from ..uapi.session import Session, handles
from ..verbs import CompletionChannel, CompletionQueue, Context

_POLL_NS = 5000  # An empty poll may switch threads, so one lasts for a round trip, unless a completion ends it.
_ADVICE = " (if it counts on something outside virtual time, use the live_fabric fixture)"


def let_others_run(scheduler: Scheduler, awaited: str) -> None:
    """As after an empty poll."""
    if not scheduler.in_callback:
        scheduler.park(f"{awaited}, trying again and again{_ADVICE}", scheduler.current.back_off(), spinning=True)


def idle_after_empty_poll(cq: CompletionQueue) -> None:
    cq.idle(_PollWait(cq), _POLL_NS)


class _PollWait:
    def __init__(self, cq: CompletionQueue) -> None:
        self._cq = cq

    def __str__(self) -> str:
        return f"a completion on {self._cq} at {self._cq.device}, which it polls{_ADVICE}"


def _nothing_yet(scheduler: Scheduler, awaited: str) -> Reply:
    let_others_run(scheduler, awaited)
    return refused(errno.EAGAIN)


@handles
def yield_task(session: Session, body: str) -> Reply:
    scheduler = session.kernel.fabric.scheduler
    if scheduler.in_callback:
        return refused(errno.EDEADLK)
    let_others_run(scheduler, body)
    return Reply()


@handles
def await_cq_event(session: Session, channel: CompletionChannel, blocking: bool) -> Reply:
    scheduler = channel.context.scheduler
    try:
        cq = channel.get_event(timeout=None if blocking else 0)
    except Timeout:
        if blocking:
            raise
        return _nothing_yet(scheduler, f"an event on {channel} at {channel.device}")
    cq.ack_events()  # the shim keeps its own count
    return Reply({"cq": session.id_of(cq)})


@handles
def await_async_event(session: Session, context: Context, blocking: bool) -> Reply:
    context.scheduler.take_reports()
    if not context.events and not context.device.removed:
        if not blocking:
            return _nothing_yet(context.scheduler, f"an async event on {context.device}")
        context.await_event()
    return Reply({"queued": bool(context.events)})


@handles
def use_rdma_cm(session: Session) -> Reply:
    raise NeedsLiveFabric("use rdma_cm in virtual time", "librdmacm talks to the kernel through libc")
