"""A state machine for a terminal: the states down the page, each with its moves hanging from it."""

import textwrap
from collections.abc import Iterator, Sequence

from .machine import ANY, DiagramState, Machine, Move

_WIDTH = 100


def _branch(move: Move, lead: str, rest: str) -> Iterator[str]:
    """The first line begins with `lead`, and the others with `rest`."""
    rest = rest.ljust(len(lead))
    for label in move.labels or [""]:
        hang = rest + " " * (0 if move.cause else label.find(" ") + 1)
        yield from textwrap.wrap(label, _WIDTH, initial_indent=lead, subsequent_indent=hang) or [lead.rstrip()]
        lead = rest


def _state(state: DiagramState, moves: list[Move], following: str | None, width: int) -> Iterator[str]:
    onward = next((move for move in moves if move.end == following), None)
    aside = [move for move in moves if move is not onward]
    yield f"┌─{'─' * width}─┐"
    yield f"│ {state.name:<{width}} │  {' · '.join(f'{name}: {fact}' for name, fact in state.facts)}".rstrip()
    yield f"└─{'┬' if moves else '─'}{'─' * width}┘"
    for move in aside:
        last = move is aside[-1] and not onward
        arrow = f"  {'└' if last else '├'}{'╌╌' if move.cause else '──'}▶ {move.end:<{width}} "
        yield from _branch(move, arrow, "" if last else "  │")
    if onward:
        yield from _branch(onward, "  │ ", "  │")
    yield "  ▼" if onward else ""


def _lines(machine: Machine) -> Iterator[str]:
    yield from (machine.title, "")
    names = [state.name for state in machine.states]
    width = max(map(len, names))
    for index, state in enumerate(machine.states):
        following = names[index + 1] if index + 1 < machine.spine else None
        yield from _state(state, [move for move in machine.moves if move.start == state.name], following, width)
    for move in machine.moves:
        if move.start == ANY:
            yield f"From {move.origin} to {move.end}: {'; '.join(move.labels) or 'no attributes'}."


def to_text(machines: Sequence[Machine]) -> str:
    return "\n\n".join("\n".join(_lines(machine)) for machine in machines) + "\n"
