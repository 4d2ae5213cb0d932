"""State machines as SVG: the way up along the top row, and the other states below its end.

Each state is a `g` element with a `data-state` attribute, so that a page can move the class `current` between them.
"""

import math
import textwrap
from collections.abc import Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement, tostring

from .machine import ANY, DiagramState, Machine, Move

_STYLE = """
.hca-states{--ink:#1f2328;--soft:#59636e;--paper:#fff;--box:#f6f8fa;--lit:#0969da;--bad:#cf222e;
font:12px system-ui,sans-serif;background:var(--paper);max-width:100%;height:auto}
@media(prefers-color-scheme:dark){.hca-states{--ink:#e6edf3;--soft:#9198a1;--paper:#0d1117;--box:#151b23;
--lit:#4493f8;--bad:#f85149}}
.hca-states text{fill:var(--soft);text-anchor:middle}
.hca-states .name,.hca-states .heading{fill:var(--ink);font-size:15px;font-weight:600}
.hca-states .left,.hca-states .heading{text-anchor:start}
.hca-states .right{text-anchor:end}
.hca-states .fact{fill:var(--ink)}
.hca-states .needs{fill:var(--lit);font-family:ui-monospace,monospace;font-size:11px}
.hca-states rect{fill:var(--box);stroke:var(--soft)}
.hca-states .current rect{fill:var(--lit);stroke:var(--lit)}
.hca-states .current text{fill:var(--paper)}
.hca-states path{fill:none;stroke:var(--ink)}
.hca-states polygon{fill:var(--ink)}
.hca-states .failure path{stroke:var(--bad);stroke-dasharray:4 3}
.hca-states .failure polygon,.hca-states .failure text{fill:var(--bad)}
"""
_MARGIN, _LINE, _STUB, _LOOP, _PAIR_OFFSET, _HEAD = 16, 15, 26, 34, 14, 8
_LABEL_CHARS = 25


class _Scale(NamedTuple):
    box_width: int
    gap: int
    row_gap: int
    labelled: bool


_FULL, _BARE = _Scale(148, 132, 92, True), _Scale(72, 30, 34, False)


def _add(parent: Element, tag: str, text: str | None = None, css: str = "", **attributes: float | str) -> Element:
    values = {name: value if isinstance(value, str) else f"{value:.0f}" for name, value in attributes.items()}
    element = SubElement(parent, tag, values | ({"class": css} if css else {}))
    element.text = text
    return element


def _arrow(parent: Element, *points: complex) -> None:
    """A line through two points, or a cubic curve of four. Points are complex numbers, x + yj."""
    words = [f"{point.real:.0f},{point.imag:.0f}" for point in points]
    _add(parent, "path", d=f"M{words[0]} {'L' if len(points) == 2 else 'C'}{' '.join(words[1:])}")
    tip = points[-1]
    back = (points[-2] - tip) / abs(points[-2] - tip) * _HEAD
    corners = (tip, tip + back * (1 + 0.45j), tip + back * (1 - 0.45j))
    _add(parent, "polygon", points=" ".join(f"{corner.real:.1f},{corner.imag:.1f}" for corner in corners))


def _stack(parent: Element, lines: Sequence[str], foot: complex, css: str) -> None:
    """Lines of text, the last of them on `foot`."""
    for up, line in enumerate(reversed(lines)):
        _add(parent, "text", line, css, x=foot.real, y=foot.imag - up * _LINE)


class _Drawing:
    def __init__(self, machine: Machine, scale: _Scale, top: float) -> None:
        self._machine, self._scale = machine, scale
        facts = max(len(state.facts) for state in machine.states) if scale.labelled else 0
        self._half = complex(scale.box_width, 30 + (facts * _LINE + 6 if facts else 0)) / 2
        tallest = max(len(move.needs) for move in machine.moves) * _LINE if scale.labelled else 0
        first_row = top + 30 + max(self._half.imag + _STUB + (_LINE if scale.labelled else 0), tallest)
        self._centres = {
            state.name: complex(
                _MARGIN + self._half.real + column * (scale.box_width + scale.gap),
                first_row + row * (2 * self._half.imag + scale.row_gap),
            )
            for state, (column, row) in zip(machine.states, self._cells(), strict=True)
        }
        self._top = top
        self.right = max(centre.real for centre in self._centres.values()) + self._half.real + _MARGIN
        self.bottom = max(centre.imag for centre in self._centres.values()) + self._half.imag + _MARGIN
        if any(self._is_loop(move) and self._is_low(move.start) for move in machine.moves):
            self.bottom += _LOOP

    def _cells(self) -> list[tuple[int, int]]:
        """The last state off the spine goes under the first on it, and the others under its end."""
        spine, others = self._machine.spine, len(self._machine.states) - self._machine.spine
        below = [(spine - 1 - index, 1) for index in range(others - 1)] + ([(0, 1)] if others else [])
        return [(column, 0) for column in range(spine)] + below

    def _is_low(self, name: str) -> bool:
        return self._centres[name].imag > self._centres[self._machine.states[0].name].imag

    def _is_loop(self, move: Move) -> bool:
        return move.start == move.end and self._scale.labelled

    def draw(self, root: Element, current: str | None) -> None:
        _add(root, "text", self._machine.title, "heading", x=_MARGIN, y=self._top + 24)
        # Lines into a state that every state can reach would cross the picture, so one stub stands for them all.
        sinks = {move.end for move in self._machine.moves if move.start == ANY}
        for move in self._machine.moves:
            if move.start == ANY:
                self._stub(root, [other for other in self._machine.moves if other.end == move.end])
            elif self._is_loop(move):
                self._loop(self._group(root, [move]), move)
            elif move.start != move.end and move.end not in sinks:
                self._edge(self._group(root, [move]), move)
        for state in self._machine.states:
            css = "current" if state.name == current else ""
            self._box(_add(root, "g", css=css, **{"data-state": state.name}), state)

    def _box(self, group: Element, state: DiagramState) -> None:
        corner, size = self._centres[state.name] - self._half, self._half * 2
        _add(group, "rect", x=corner.real, y=corner.imag, width=size.real, height=size.imag, rx=7)
        _add(group, "text", state.name, "name", x=corner.real + self._half.real, y=corner.imag + 20)
        for row, (name, fact) in enumerate(state.facts if self._scale.labelled else ()):
            y = corner.imag + 39 + row * _LINE
            _add(group, "text", name, "left", x=corner.real + 9, y=y)
            _add(group, "text", fact, "right fact", x=corner.real + size.real - 9, y=y)

    def _group(self, root: Element, moves: list[Move]) -> Element:
        group = _add(root, "g", css="failure" if all(move.cause and self._is_low(move.end) for move in moves) else "")
        _add(
            group, "title", "\n".join(line for move in moves for line in (f"{move.origin} → {move.end}", *move.labels))
        )
        return group

    def _stub(self, root: Element, moves: list[Move]) -> None:
        group, tip = self._group(root, moves), self._centres[moves[0].end] - self._half.imag * 1j
        _arrow(group, tip - (_STUB if self._scale.labelled else _HEAD * 2) * 1j, tip)
        if self._scale.labelled:
            phrases = [f"if {move.cause}" if move.cause else f"from {move.origin}" for move in moves]
            _stack(group, textwrap.wrap(", or ".join(phrases), _LABEL_CHARS), tip - (_STUB + 5) * 1j, "")

    def _loop(self, group: Element, move: Move) -> None:
        outward = 1j if self._is_low(move.start) else -1j
        foot = self._centres[move.start] + outward * self._half.imag
        _arrow(group, foot - 14, foot - 26 + outward * _LOOP, foot + 26 + outward * _LOOP, foot + 14)

    def _border(self, name: str, direction: complex, shift: complex) -> complex:
        """Where a line in that direction, from a shifted centre, leaves a state's box."""
        axes = (self._half.real, direction.real, shift.real), (self._half.imag, direction.imag, shift.imag)
        sides = [(half - math.copysign(1, step) * offset) / abs(step) for half, step, offset in axes if step]
        return self._centres[name] + shift + direction * min(sides)

    def _edge(self, group: Element, move: Move) -> None:
        span = self._centres[move.end] - self._centres[move.start]
        direction = span / abs(span)
        has_return = any((other.start, other.end) == (move.end, move.start) for other in self._machine.moves)
        offset = direction * 1j * (_PAIR_OFFSET if self._scale.labelled else _PAIR_OFFSET / 3) if has_return else 0j
        start, end = self._border(move.start, direction, offset), self._border(move.end, -direction, offset)
        _arrow(group, start, end)
        if self._scale.labelled:
            lines, css = (textwrap.wrap(move.cause, _LABEL_CHARS), "") if move.cause else (move.needs, "needs")
            if span.imag:
                _stack(group, lines, (start + end) / 2 + offset - 6, f"{css} {'right' if offset.real <= 0 else 'left'}")
            else:
                _stack(group, lines, (start + end) / 2 - 7j, css)


def to_svg(machines: Sequence[Machine], current: str | None = None, *, bare: bool = False) -> str:
    """`current` names a state to light up. A bare drawing is small, and has its words in tooltips."""
    root = Element("svg", {"xmlns": "http://www.w3.org/2000/svg", "class": "hca-states", "role": "img"})
    root.set("aria-label", f"States of: {', '.join(machine.title for machine in machines)}")
    _add(root, "style", _STYLE)
    width = height = 0.0
    for machine in machines:
        drawing = _Drawing(machine, _BARE if bare else _FULL, height)
        drawing.draw(root, current)
        width, height = max(width, drawing.right), drawing.bottom
    root.attrib |= {"width": f"{width:.0f}", "height": f"{height:.0f}", "viewBox": f"0 0 {width:.0f} {height:.0f}"}
    return tostring(root, encoding="unicode") + "\n"
