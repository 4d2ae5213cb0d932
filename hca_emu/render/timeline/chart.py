"""What the page draws: columns, the items down them, and the tracks of states and pools beside them."""

import dataclasses
import enum
from typing import Any

SM_COLUMN = 0
NO_COLUMN = -1
_EXACT_IN_SCRIPT = 2**53


class Level(enum.IntEnum):
    ROUTINE = 0  # folded away at first
    KEY = 1
    WARNING = 2  # the transport may recover
    ERROR = 3


@dataclasses.dataclass(slots=True)
class Track:
    """The states of a QP, a port or the SM, or the use of a pool. `values[n]` holds from the item `starts[n]` on."""

    number: int
    kind: str  # qp, port, sm or pool
    column: int
    name: str
    diagram: str = ""
    limit: int = 0
    starts: list[int] = dataclasses.field(default_factory=list)
    values: list[str | int | None] = dataclasses.field(default_factory=list)

    def change(self, item: int, value: str | int | None) -> None:
        self.starts.append(item)
        self.values.append(value)


@dataclasses.dataclass(slots=True)
class Item:
    """An event, or a few that belong together. Items, columns and tracks name each other by number."""

    number: int
    time_ns: int
    column: int
    fields: dict[str, Any]
    shape: str = "text"  # see drawing.js
    level: Level = Level.KEY
    label: str = ""
    explanation: str = ""
    tracks: list[int] = dataclasses.field(default_factory=list)  # the QPs or the port that it is about, its own first
    origin: int = -1  # the sending of a packet that arrives or is lost, or the verb behind a change of state
    aim: int = NO_COLUMN  # where a packet is going
    repeats: int = 0  # like items after it, which were made routine
    likeness: object = None


def _exact(value: Any) -> Any:
    if type(value) is int:
        return value if value < _EXACT_IN_SCRIPT else hex(value)
    return {name: _exact(field) for name, field in value.items()} if isinstance(value, dict) else value


@dataclasses.dataclass
class Chart:
    event_count: int = 0
    columns: list[str] = dataclasses.field(default_factory=lambda: ["SM and switches"])
    tracks: list[Track] = dataclasses.field(default_factory=list)
    items: list[Item] = dataclasses.field(default_factory=list)

    def for_script(self) -> dict[str, Any]:
        """Return the data of the page.

        Items go as one array for each attribute, which packs small and parses fast. Their fields share lists of
        names. The stored key for a column is `lane`.
        """
        items, layouts = self.items, dict[tuple[str, ...], int]()
        plain = ("shape", "level", "label", "explanation", "tracks", "origin", "aim", "repeats")
        arrays = {name: [getattr(item, name) for item in items] for name in plain}
        arrays["lane"] = [item.column for item in items]
        arrays["seconds"] = [item.time_ns // 10**9 for item in items]
        arrays["nanoseconds"] = [item.time_ns % 10**9 for item in items]
        arrays["layout"] = [layouts.setdefault(tuple(item.fields), len(layouts)) for item in items]
        arrays["values"] = [list(map(_exact, item.fields.values())) for item in items]
        tracks = [{"lane" if k == "column" else k: v for k, v in fields_of(track).items()} for track in self.tracks]
        return {
            "eventCount": self.event_count,
            "lanes": self.columns,
            "tracks": tracks,
            "layouts": list(layouts),
            "items": arrays,
        }


def fields_of(record: Any) -> dict[str, Any]:
    return {name: getattr(record, name) for name in record.__match_args__}
