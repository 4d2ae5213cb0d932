"""Traces as files: a line of JSON that names the format, a line for each event, and a line that marks the end."""

import dataclasses
import io
import json
import operator
import os
from collections.abc import Iterator
from types import GenericAlias
from typing import Any

from ..errors import InputError
from ..errors.inputs import require_text
from .events import TYPES, Lost, TraceEvent
from .output import Output

FORMAT = "hca-emu-trace"
VERSION = 1
_MAX_LINE = 16 << 20

_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_COLUMNS = {kind: ("type", *kind.__match_args__) for kind in TYPES.values()}
_GETTERS = {kind: operator.attrgetter(*columns) for kind, columns in _COLUMNS.items()}


class TraceWriter(Output):
    noun = "trace"
    opening = rb'\{\s*"format":\s*"%b"' % FORMAT.encode()

    def __init__(self, path: str | os.PathLike[str], *, seed: int, virtual_time: bool) -> None:
        super().__init__(path)
        self._line({"format": FORMAT, "version": VERSION, "seed": seed, "clock": "virtual" if virtual_time else "live"})

    def _line(self, fields: dict[str, Any]) -> None:
        self._write(f"{_encode(fields)}\n".encode())

    def add(self, event: TraceEvent) -> None:
        kind = type(event)
        self._line(dict(zip(_COLUMNS[kind], _GETTERS[kind](event), strict=True)))

    def close(self) -> None:
        self._line({"type": "end"})
        super().close()


def _object(line: str) -> dict[str, Any] | None:
    try:
        parsed = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return parsed if isinstance(parsed, dict) else None


def _check_header(name: str, header: dict[str, Any] | None) -> None:
    if not header or header.get("format") != FORMAT or not isinstance(header.get("version"), int):
        raise InputError(f'{name} is not a trace: its first line should have "format":"{FORMAT}" and a version')
    if header["version"] > VERSION:
        raise InputError(f"{name} is a trace of version {header['version']}, and this hca-emu reads up to {VERSION}")


def _field_types(kind: type[TraceEvent]) -> list[tuple[str, Any]]:
    fields = (field for field in dataclasses.fields(kind) if field.type is not Any)
    return [
        (field.name, field.type.__origin__ if isinstance(field.type, GenericAlias) else field.type) for field in fields
    ]


_FIELD_TYPES = {kind: _field_types(kind) for kind in TYPES.values()}


def _event(where: str, fields: dict[str, Any] | None) -> TraceEvent:
    if fields is None:
        raise InputError(f"{where} is not a JSON object")
    kind = TYPES.get(str(fields.get("type")))
    if kind is None:
        raise InputError(f"{where} has the unknown type {fields.get('type')!r}")
    if missing := [name for name in kind.__match_args__ if name not in fields]:
        raise InputError(f"{where}, a {kind.type} event, lacks {', '.join(missing)}")
    for name, allowed in _FIELD_TYPES[kind]:
        value = fields[name]
        if not isinstance(value, allowed) or (allowed is list and not all(isinstance(item, str) for item in value)):
            raise InputError(f"{where}, a {kind.type} event, cannot have {value!r} as its {name}")
    if not -(2**63) <= fields["time_ns"] < 2**63:
        raise InputError(f"{where} has a time_ns that does not fit in 64 bits")
    return kind(*(fields[name] for name in kind.__match_args__))


def _numbered_lines(name: str, file: io.TextIOBase) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(iter(lambda: file.readline(_MAX_LINE + 1), ""), 1):
        if len(line) > _MAX_LINE:
            raise InputError(f"line {number} of {name} is over the {_MAX_LINE >> 20} MiB that a trace's line may have")
        if line.strip():
            yield number, line


def read_trace(path: str | os.PathLike[str]) -> Iterator[TraceEvent]:
    """The events of a trace file, one at a time. If the file was cut short, the last is a Lost."""
    name, time_ns, has_ended = os.fspath(path), 0, False
    with open(path, "rb") as raw, io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)), "replace") as file:
        require_text(name, raw.peek())
        lines = _numbered_lines(name, file)
        _check_header(name, _object(next(lines, (0, ""))[1]))
        for number, line in lines:
            fields = _object(line)
            has_ended = fields == {"type": "end"}
            if not has_ended and (fields is not None or line.endswith("\n")):
                event = _event(f"line {number} of {name}", fields)
                time_ns = event.time_ns
                yield event
    if not has_ended:
        yield Lost(time_ns, "", None, "the file ends before the trace does")
