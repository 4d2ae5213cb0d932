"""Tables for Jupyter. Every value is shown as text."""

import html
import itertools
from collections.abc import Iterable, Mapping, Sequence

_MAX_ROWS = 200


def _row(tag: str, cells: Iterable[object]) -> str:
    return f"<tr>{''.join(f'<{tag} style=text-align:left>{html.escape(str(cell))}</{tag}>' for cell in cells)}</tr>"


def table(subject: object, rows: Iterable[Sequence[object]], header: Sequence[str] = ()) -> str:
    """The caption is the subject's repr."""
    remaining = iter(rows)
    shown = [_row("td", row) for row in itertools.islice(remaining, _MAX_ROWS)]
    if more := sum(1 for _ in remaining):
        shown.append(_row("td", [f"and {more} more"]))
    caption = f"<caption style=text-align:left><b>{html.escape(repr(subject).strip('<>'))}</b></caption>"
    return f"<table>{caption}{_row('th', header) if header else ''}{''.join(shown)}</table>"


def fact_table(subject: object, facts: Mapping[str, object]) -> str:
    """Facts that are None are left out, and GIDs and keys are in hexadecimal."""

    def worded(name: str, value: object) -> object:
        if isinstance(value, bytes):
            return value.hex(":", 2)
        return hex(value) if isinstance(value, int) and name.endswith(("key", "qp_num", "iova")) else value

    return table(subject, ((name, worded(name, value)) for name, value in facts.items() if value is not None))
