"""Replay tokens: `hca`, a version, a dash, and base 32 of LEB128 numbers with a checksum."""

import base64
import re
import zlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Self

from ..errors import InputError
from ..sim.explored import ChoicePoint
from .schedule import Schedule

VERSION = 1
_CHECK_BYTES = 2
_HEADER_NUMBERS = 5


class TokenError(InputError):
    """The text is not a replay token that this version can read."""


def name_code(name: str) -> int:
    """Short enough for four bytes of LEB128."""
    return zlib.crc32(name.encode(errors="replace")) >> 4


def fingerprint(points: Iterable[ChoicePoint]) -> int:
    return name_code("".join(f"{point.who} {point.what} {point.time_ns}\n" for point in points))


def _pack(number: int) -> Iterator[int]:
    while number >= 0x80:
        yield number & 0x7F | 0x80
        number >>= 7
    yield number


def _unpack(data: bytes) -> list[int]:
    groups = re.findall(rb"[\x80-\xff]*[\x00-\x7f]", data)
    return [sum((byte & 0x7F) << 7 * index for index, byte in enumerate(group)) for group in groups]


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(4)[:_CHECK_BYTES]


class Token(NamedTuple):
    test: int  # the name_code of the test's name
    max_steps: int
    lead_in: int  # the fingerprint of the points up to the last deviation
    length: int  # how many points the failing run had
    whole: int  # their fingerprint
    deviations: dict[tuple[int, int], int]  # nanoseconds, by the name_code of who and by nth

    @classmethod
    def of(cls, test: str, run: Schedule) -> Self:
        lead_in = run.points[: run.deviations[-1].position + 1] if run.deviations else []
        deviations = {(name_code(point.who), point.nth): delay_ns for point, delay_ns, _ in run.deviations}
        return cls(
            name_code(test), run.max_steps, fingerprint(lead_in), len(run.points), fingerprint(run.points), deviations
        )

    def __str__(self) -> str:
        numbers = [self.test, self.max_steps, self.lead_in, self.length, self.whole]
        for (who, nth), delay_ns in self.deviations.items():
            numbers += who, nth, delay_ns
        data = bytes(byte for number in numbers for byte in _pack(number))
        return f"hca{VERSION}-{base64.b32encode(data + _checksum(data)).decode().rstrip('=').lower()}"

    @classmethod
    def parse(cls, text: str) -> Self:
        """Letter case, quotes and the line breaks of a wrapped copy do not matter."""
        if not isinstance(text, str):
            raise TypeError(f"a replay token must be a str, not {type(text).__name__}")
        match = re.fullmatch(r"HCA(\d{1,9})-(.*)", re.sub(r"""[\s"'`\ufeff]""", "", text).upper())
        if match is None:
            raise TokenError(f"{text[:40]!r} is not a replay token: those begin with hca{VERSION}-")
        if int(match[1]) != VERSION:
            fix = "upgrade hca-emu" if int(match[1]) > VERSION else "explore again"
            raise TokenError(f"the replay token has version {match[1]}, and this hca-emu reads {VERSION}: {fix}")
        try:
            raw = base64.b32decode(match[2] + "=" * (-len(match[2]) % 8))
        except ValueError:
            raw = b""
        data, checksum = raw[:-_CHECK_BYTES], raw[-_CHECK_BYTES:]
        numbers = _unpack(data)
        header, rest = numbers[:_HEADER_NUMBERS], numbers[_HEADER_NUMBERS:]
        if checksum != _checksum(data) or len(header) < _HEADER_NUMBERS or len(rest) % 3:
            raise TokenError("the replay token is cut short or mistyped: copy it again")
        test, max_steps, lead_in, length, whole = header
        deviations = {(who, nth): delay_ns for who, nth, delay_ns in zip(*[iter(rest)] * 3, strict=True)}
        return cls(test, max_steps, lead_in, length, whole, deviations)
