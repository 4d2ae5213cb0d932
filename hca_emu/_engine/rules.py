"""The engine's QP transition table, in the keywords of modify."""

from .enums import MASK_BITS, QPState, QPType
from .raw import lib

WAY_UP = (QPState.RESET, QPState.INIT, QPState.RTR, QPState.RTS)


def transition_keywords(qp_type: QPType, start: QPState, end: QPState) -> tuple[list[str], list[str]] | None:
    """Return the keywords that `QueuePair.modify` needs for a move, and those that it accepts besides.

    The result is None if there is no such move.
    """
    rule = lib.hca_qp_transition(QPType(qp_type), QPState(start), QPState(end))
    needs, accepts = ([name for name, bit in MASK_BITS.items() if bit & mask] for mask in (rule.needs, rule.accepts))
    return (needs, accepts) if rule.legal else None
