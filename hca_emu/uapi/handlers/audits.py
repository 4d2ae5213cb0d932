"""What a program tells the findings. `number` is the id of an object that may have gone."""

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
    session.kernel.fabric.registry.auditor.destroy_blocked(next(iter(session.event_files), None), session.name, count)
    return Reply()
