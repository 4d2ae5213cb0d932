"""Reads requests and writes replies as c_ext/engine/include/hca/schema.h declares them."""

import functools
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from .._engine.enums import c_names
from .._engine.raw import ffi, lib
from ..errors import Refusal

Fields = dict[str, Any]  # a struct's members

MAX_MESSAGE_BYTES: int = lib.HCA_MAX_MESSAGE_BYTES
MAX_FDS: int = lib.HCA_MAX_MESSAGE_FDS
MAX_TREE_PATH: int = lib.HCA_MAX_TREE_PATH
DEVICE_FILE_TAG: int = lib.HCA_DEVICE_FILE_TAG
FD_MEMORY: int = lib.HCA_FD_MEMORY
FD_CHANNEL: int = lib.HCA_FD_CHANNEL
PATH_KINDS = {name.lower(): kind for kind, name in c_names("hca_path_kind", "HCA_PATH_").items()}
_ATTACHMENTS = {"fd": (lib.HCA_WITH_FD, int), "host": (lib.HCA_WITH_HOST, str), "body": (lib.HCA_WITH_BODY, str)}


class ObjectId(int):
    """The type of an hca_id. A handler is given the object itself."""


# By the name or the kind of a C type. An enum's value is its name, in lower case and without the common prefix.
_TYPES: dict[str, Any] = {"unsigned long long": ObjectId, "_Bool": bool, "enum": str, "struct": Fields, "array": bytes}


class ShimRequest(NamedTuple):
    name: str
    fields: Fields
    resumed: bool  # it comes again, after a pause
    stack: str  # its caller's, if that was sent


class Reply(NamedTuple):
    fields: Mapping[str, object] = {}  # all that the schema declares, or none if they are all zero
    fds: Sequence[int] = ()
    gives_fds: bool = False  # whether they are closed here once sent
    status: int = 0  # a negative errno, or a pause in nanoseconds
    payload: bytes = b""  # the packed fields, or the reason for the errno

    def encode(self) -> bytes:
        return (self.status.to_bytes(8, sys.byteorder, signed=True) + self.payload)[: MAX_MESSAGE_BYTES - 1]


def refused(code: int, why: str = "") -> Reply:
    return Reply(status=-code, payload=os.fsencode(why))


def malformed(why: str) -> Refusal:
    return Refusal("answer a malformed request", why)


def _reader(ctype: Any) -> Callable[[Any], Any] | None:
    """What turns a value of a C type into Python's own. None where cffi has done that."""
    if ctype.kind == "enum":
        prefix = os.path.commonprefix(list(ctype.relements))  # noqa: RUF071  (they are not paths)
        return {value: name.removeprefix(prefix).lower() for value, name in ctype.elements.items()}.__getitem__
    if ctype.kind != "struct":
        return _TYPES.get(ctype.cname) or _TYPES.get(ctype.kind)
    names = [name for name, _ in ctype.fields]
    readers = [(name, reader) for name, field in ctype.fields if (reader := _reader(field.type))]

    def read_struct(struct: Any) -> Fields:
        fields = {name: getattr(struct, name) for name in names}
        for name, read in readers:
            fields[name] = read(fields[name])
        return fields

    return read_struct


class Declaration:
    """One HCA_REQUEST. `types` has the Python type of each field and attachment."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._request, self._reply = ffi.typeof(f"struct hca_{name}_request *"), ffi.typeof(f"hca_reply_to_{name} *")
        self._size, self._read = ffi.sizeof(self._request.item), _reader(self._request.item)
        self._reply_names = {member for member, _ in self._reply.item.fields}
        self.types: dict[str, object] = {
            member: _TYPES.get(field.type.cname) or _TYPES.get(field.type.kind, int)
            for member, field in self._request.item.fields
        }
        flags = getattr(lib, f"hca_{name}_flags")
        self.types |= {attachment: kind for attachment, (flag, kind) in _ATTACHMENTS.items() if flags & flag}

    def unpack(self, data: bytes, fds: Sequence[int], resumed: bool) -> ShimRequest:
        if len(data) < self._size:
            raise malformed(f"{self.name} has {self._size} bytes of fields, and only {len(data)} came")
        assert self._read is not None
        try:
            fields = self._read(ffi.from_buffer(self._request, data))
        except (ValueError, KeyError) as error:
            raise malformed(f"a field of {self.name} is out of range ({error})") from None
        host, body, stack = os.fsdecode(data[self._size :] + b"\0\0").split("\0", 3)[:3]
        for name, value in ("fd", fds[0] if fds else None), ("host", host), ("body", body):
            if name in self.types:
                fields[name] = value
            elif value not in (None, ""):
                raise malformed(f"{self.name} takes no {name}")
        return ShimRequest(self.name, fields, resumed, stack)

    def pack_reply(self, fields: Mapping[str, object]) -> bytes:
        if fields and fields.keys() != self._reply_names:
            raise TypeError(f"the reply to {self.name} and its schema differ in {fields.keys() ^ self._reply_names}")
        return bytes(ffi.buffer(ffi.new(self._reply, fields)))


@functools.cache
def declaration(name: str) -> Declaration:
    if not (name.isascii() and name.isidentifier() and hasattr(lib, f"hca_{name}_flags")):
        raise malformed(f"there is no request {name!r}")
    return Declaration(name)


def parse_request(data: bytes, fds: Sequence[int]) -> ShimRequest:
    name, _, rest = data[1:].partition(b"\0")
    return declaration(os.fsdecode(name)).unpack(rest, fds, resumed=data[0] != 0)


def new_qp_attr(fields: Fields) -> Any:
    return ffi.new("struct hca_qp_attr *", fields)
