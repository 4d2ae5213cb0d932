"""Writes the shim's requests from text: `name field=number struct.member=number|host|body`. Other fields are zero."""

import sys

from hca_emu._engine.raw import ffi


def _store(fields, struct, path, number):
    offset, ctype = 0, struct
    for name in path.split("."):
        member = dict(ctype.fields or ())[name]
        offset, ctype = offset + member.offset, member.type
    size = ffi.sizeof(ctype)
    order = "big" if ctype.kind == "array" else sys.byteorder
    fields[offset : offset + size] = (number % 256**size).to_bytes(size, order)


def encode(line):
    """A line that does not fit the schema is sent as it is, after its name."""
    words, _, strings = line.partition(b"|")
    name, _, assignments = words.partition(b" ")
    try:
        struct = ffi.typeof(f"struct hca_{name.decode('ascii')}_request")
        fields = bytearray(ffi.sizeof(struct))
        for assignment in assignments.decode().split():
            path, value = assignment.split("=")
            _store(fields, struct, path, int(value, 0))
    except (ffi.error, ValueError, KeyError, AttributeError):
        fields = assignments
    return b"\0" + name + b"\0" + bytes(fields) + strings.replace(b"|", b"\0", 1)
