"""Data verbs, which come here only while something watches them."""

from ...verbs import Call, Resource
from ..session import Session, handles
from ..wire import Reply


@handles
def data_call(session: Session, kind: int, target: Resource) -> Reply:
    """The program makes the call itself, unless a hook refuses it."""
    from ...faults.names import DATA_CALLS

    Call(DATA_CALLS[kind], target.context.process, target).make(target.engine.call_hooks, lambda: None)
    return Reply()
