"""A state machine as data, and a QP's as the engine's transition table has it."""

from typing import NamedTuple

from ..._engine.enums import QPState, QPType
from ..._engine.rules import WAY_UP, transition_keywords

ANY = "any"


class DiagramState(NamedTuple):
    name: str
    facts: tuple[tuple[str, str], ...] = ()  # such as ("post_send", "refused")


class Move(NamedTuple):
    """`start` may be ANY. A move with a `cause` is not made by modify."""

    start: str
    end: str
    needs: tuple[str, ...] = ()
    accepts: tuple[str, ...] = ()
    cause: str = ""
    but: tuple[str, ...] = ()  # the states that ANY leaves out

    @property
    def origin(self) -> str:
        return self.start if self.start != ANY else " but ".join(("any state", *self.but))

    @property
    def labels(self) -> list[str]:
        lists = {"needs": self.needs, "accepts": self.accepts}
        return [self.cause] if self.cause else [f"{word} {', '.join(names)}" for word, names in lists.items() if names]


class Machine(NamedTuple):
    """The first `spine` states are the way up, in order."""

    title: str
    states: tuple[DiagramState, ...]
    moves: tuple[Move, ...]
    spine: int


def qp_machine(qp_type: QPType) -> Machine:
    """Every move that modify may make."""
    rules = {
        (start, end): rule for start in QPState for end in QPState if (rule := transition_keywords(qp_type, start, end))
    }
    # The table lets any state go to RESET and ERR. A type that has no other way out of a state never enters it.
    exits = (QPState.RESET, QPState.ERR)
    states = [s for s in QPState if s in exits or any(start is s and end not in exits for start, end in rules)]
    moves = [
        Move(start.name, end.name, tuple(needs), tuple(accepts))
        for (start, end), (needs, accepts) in rules.items()
        if end not in exits
    ]
    moves += [Move(ANY, end.name, but=tuple(s.name for s in states if (s, end) not in rules)) for end in exits]
    return Machine(f"{qp_type.name} QP", tuple(DiagramState(state.name) for state in states), tuple(moves), len(WAY_UP))
