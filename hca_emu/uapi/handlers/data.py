"""Data verbs, which come here only while something watches them."""

from ...verbs import Call, Resource
from ..schema import Reply, malformed
from ..session import Session, handles


@handles
def data_call(session: Session, kind: int, target: Resource) -> Reply:
    """The program makes the call itself, unless a hook refuses it."""
    from ...faults.names import DATA_CALLS

    if not 0 <= kind < len(DATA_CALLS):
        raise malformed(f"there is no data call {kind}")
    Call(DATA_CALLS[kind], target.context.process, target).make(lambda: None)
    return Reply()
