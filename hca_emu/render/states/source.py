"""State machines as source for Graphviz and Mermaid."""

import textwrap
from collections.abc import Iterator, Sequence

from .machine import ANY, Machine, Move

_LABEL_WIDTH = 34


def _label(move: Move) -> list[str]:
    return [line for label in move.labels for line in textwrap.wrap(label, _LABEL_WIDTH)]


def _nodes(machine: Machine, number: int) -> Iterator[tuple[str, list[str]]]:
    """Each node's id and lines. A move from any state gets a node of its own to start from."""
    for state in machine.states:
        yield f"{state.name}_{number}", [state.name, *(f"{name}: {fact}" for name, fact in state.facts)]
    for move in machine.moves:
        if move.start == ANY:
            yield _ends(move, number)[0], [move.origin]


def _ends(move: Move, number: int) -> tuple[str, str]:
    end = f"{move.end}_{number}"
    return f"{ANY}_{end}" if move.start == ANY else f"{move.start}_{number}", end


def to_dot(machines: Sequence[Machine]) -> str:
    newline = r"\n"
    lines = ["digraph states {", '  fontname="sans-serif"', '  edge [fontname="sans-serif" fontsize=9]']
    lines.append('  node [fontname="sans-serif" fontsize=11 shape=box style=rounded]')
    for number, machine in enumerate(machines, 1):
        lines += [f"  subgraph cluster_{number} {{", f'    label="{machine.title}"']
        for name, text in _nodes(machine, number):
            shape = " shape=plain" if name.startswith(ANY) else ""
            lines.append(f'    {name} [label="{newline.join(text)}"{shape}]')
        for move in machine.moves:
            style = " style=dashed" if move.cause else ""
            lines.append(f'    {" -> ".join(_ends(move, number))} [label="{newline.join(_label(move))}"{style}]')
        lines.append("  }")
    return "\n".join([*lines, "}", ""])


def to_mermaid(machines: Sequence[Machine]) -> str:
    lines = ["flowchart TB"]
    for number, machine in enumerate(machines, 1):
        lines.append(f'  subgraph machine_{number} ["{machine.title}"]')
        lines += [f'    {name}("{"<br>".join(text)}")' for name, text in _nodes(machine, number)]
        for move in machine.moves:
            start, end = _ends(move, number)
            label = f'|"{"<br>".join(_label(move))}"|' if move.labels else ""
            lines.append(f"    {start} {'-.->' if move.cause else '-->'}{label} {end}")
        lines.append("  end")
    return "\n".join([*lines, ""])
