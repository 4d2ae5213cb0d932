"""The messages between a program and the supervisor. c_ext/shim/message.h is the other end."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

MAX_MESSAGE_BYTES = 4095
MAX_FDS = 2
_INTEGERS, _GIDS = range(-(2**63), 2**64), range(2**128)


class ShimRequest(NamedTuple):
    verb: str
    fields: dict[str, Any]  # integers; those named `group.name` are gathered into a dict called `group`
    body: str


class Reply(NamedTuple):
    fields: Mapping[str, int | bytes] = {}
    body: str = ""
    fds: Sequence[int] = ()
    gives_fds: bool = False  # whether they are closed here once sent

    def encode(self) -> bytes:
        fields = " ".join(
            f"{name}=0x{value.hex()}" if isinstance(value, bytes) else f"{name}={value:d}"
            for name, value in self.fields.items()
        )
        return os.fsencode(f"{fields}\n{self.body}")[:MAX_MESSAGE_BYTES]


def split_preamble(data: bytes) -> tuple[bool, str, bytes]:
    """Whether the request comes again after a pause, its caller's stack if that was sent, and the request itself."""
    resumed, data = data.startswith(b"+"), data.removeprefix(b"+")
    stack, _, request = data[1:].partition(b"\0") if data.startswith(b"@") else (b"", b"", data)
    return resumed, os.fsdecode(stack), request


def parse_request(data: bytes) -> ShimRequest:
    """Raises ValueError if it is malformed."""
    line, _, body = os.fsdecode(data).partition("\n")
    verb, *assignments = line.split(" ")
    fields: dict[str, Any] = {}
    groups: dict[str, dict[str, int]] = {}
    for assignment in assignments:
        path, _, value = assignment.partition("=")
        group, _, name = path.rpartition(".")
        number = int(value, 0)
        if number not in (_GIDS if name.endswith("gid") else _INTEGERS) or path in ("body", "fd"):
            raise ValueError(f"{path} cannot be {value}")
        (groups.setdefault(group, {}) if group else fields)[name] = number
    return ShimRequest(verb, fields | groups, body)
