"""Pinned buffers, and addresses for them that are the same in every run."""

import errno
from collections import defaultdict
from typing import Any, TypeAlias

from .._engine import PAGE_SIZE
from .._engine.buffers import BufferExport
from ..errors import ExhaustedError, Refusal

# Anything with the buffer protocol, which has no type of its own before Python 3.12.
Buffer: TypeAlias = Any


def pages_touched(address: int, length: int) -> int:
    return (address % PAGE_SIZE + length + PAGE_SIZE - 1) // PAGE_SIZE


class Pin(BufferExport):
    """Keeps a buffer from being freed, resized or moved until release()."""

    __slots__ = ("_export", "address", "length", "writable")

    def __init__(self, what: str, buffer: Buffer) -> None:
        with memoryview(buffer) as view:
            if not view.c_contiguous or view.format.lstrip("<>=@") == "O":
                why = f"this {type(buffer).__name__} is not one contiguous run of plain bytes"
                raise Refusal(what, why, "copy it into a bytearray", errno=errno.EFAULT)
            self.writable = not view.readonly
        super().__init__(buffer)

    def require_writable(self, what: str) -> None:
        if not self.writable:
            fix = "use a writable buffer such as a bytearray, or ask for read access only"
            raise Refusal(what, "the device could write to it, and the buffer is read-only", fix, errno=errno.EFAULT)


class AddressSpace:
    """Hands out page-aligned ranges with a gap after each. Freed ones are reused only when fresh ones run out."""

    def __init__(self, start: int, end: int) -> None:
        self._next, self._end = start, end
        self._freed: defaultdict[int, list[int]] = defaultdict(list)

    def take(self, what: str, length: int) -> int:
        pages = pages_touched(0, length)
        address, after = self._next, self._next + (pages + 1) * PAGE_SIZE
        if after <= self._end:
            self._next = after
            return address
        if not self._freed[pages]:
            raise ExhaustedError(what, f"no range of {pages} pages is left in the address space", "map less at once")
        return self._freed[pages].pop()

    def give_back(self, address: int, length: int) -> None:
        freed = self._freed[pages_touched(0, length)]
        if len(freed) < 4096:
            freed.append(address)
