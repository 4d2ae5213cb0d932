"""What a program tells the audits and the hooks."""

from ...verbs import Call, Resource
from ..schema import malformed
from ..session import Session, handles


@handles
def ack_async_event(session: Session, number: int) -> None:
    """`number` is the id of an object that may have gone."""
    if isinstance(element := session.objects.get(number), Resource):
        element.registry.auditor.events_owed[element] -= 1


@handles
def awaiting_acks(session: Session, count: int) -> None:
    session.kernel.fabric.registry.auditor.destroy_blocked(next(iter(session.event_files), None), session.name, count)


@handles
def data_call(session: Session, kind: int, target: Resource) -> None:
    """A data verb comes here only while it is watched. The program makes the call itself, unless a hook refuses it."""
    from ...faults.names import DATA_CALLS

    if not 0 <= kind < len(DATA_CALLS):
        raise malformed(f"there is no data call {kind}")
    Call(DATA_CALLS[kind], target.context.process, target).make(lambda: None)
