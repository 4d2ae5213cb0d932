"""What a program tells the findings. `number` is the id of an object that may have gone."""

from ...errors.causes import counted
from ...verbs import Resource
from ..schema import Reply
from ..session import Session, handles


@handles
def ack_async_event(session: Session, number: int) -> Reply:
    if isinstance(element := session.objects.get(number), Resource):
        element.registry.auditor.events_owed[element] -= 1
    return Reply()


@handles
def awaiting_acks(session: Session, count: int) -> Reply:
    fabric = session.kernel.fabric
    text = f"a destroy in {session.name} is blocked by {counted('event', count)} that nothing has acknowledged"
    fabric.findings.add(
        "events-unacknowledged", next(iter(session.event_files), None), fabric.trace.callers.here(), text
    )
    return Reply()
