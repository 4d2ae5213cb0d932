"""RMPP, which carries a long MAD as numbered segments under a window that the receiver grants.

The window starts at one segment. The receiver acknowledges the end of each window, the last segment, and anything that
shows a loss; a sender that hears nothing goes back to the last acknowledgement.
"""

import dataclasses
import enum
from collections.abc import Callable
from typing import TYPE_CHECKING

from ...sim import Timer
from .datagram import RESPONSE, Mad, MadAddress, RMPPHeader

if TYPE_CHECKING:
    from .port import MadPort

_WINDOW = 64
_PAYLOAD = 220  # what follows the RMPP header in a segment, the rest of the class's header included
_NO_RESPONSE_TIME = 0x1F
_ACK_TIMEOUT = 0.1
_RETRIES = 15
_RECEIVE_TIMEOUT = 40
_CLEANUP_TIMEOUT = 10  # a finished receive stays, to acknowledge repeats

# The peer's LID, then the class, the transaction and whether its data is a response.
Key = tuple[str, int, int, bool]


class _Type(enum.IntEnum):
    DATA = 1
    ACK = 2
    STOP = 3
    ABORT = 4


def _key(mad: Mad, peer: MadAddress) -> Key:
    return peer.av.destination, mad.mgmt_class, mad.tid, mad.is_response


def _framed(mad: Mad, data: bytes, flip: int = 0, **fields: int) -> Mad:
    header = RMPPHeader(version=1, active=1, response_time=_NO_RESPONSE_TIME, **fields)
    class_header = bytes(header) + mad.class_header[RMPPHeader.size :]
    return dataclasses.replace(mad, method=mad.method ^ flip, class_header=class_header, data=data)


class Transfer:
    """One MAD on its way out. `on_end` gets None, or why it failed."""

    def __init__(self, rmpp: "RMPP", mad: Mad, to: MadAddress, on_end: Callable[[str | None], None]) -> None:
        self._rmpp, self._mad, self._to, self._on_end = rmpp, mad, to, on_end
        self.key = _key(mad, to)
        self._count = max(1, -(-len(mad.data) // mad.capacity))
        self._acknowledged = self._sent = self._timeouts = 0
        self._window = 1
        self._timer: Timer | None = None

    def push(self) -> None:
        mad, size, count = self._mad, self._mad.capacity, self._count
        padding = count * size - len(mad.data)
        while self._sent < min(self._window, count):
            self._sent = number = self._sent + 1
            first, last = number == 1, number == count
            length = _PAYLOAD * (count if first else 1) - padding if first or last else 0
            data = mad.data[(number - 1) * size : number * size]
            segment = _framed(
                mad, data, type=_Type.DATA, first=first, last=last, segment=number, length_or_window=length
            )
            self._rmpp.port.post(segment, self._to)
        if self._timer is not None:
            self._timer.cancel()
        self._timer = self._rmpp.port.scheduler.call_later(_ACK_TIMEOUT, self._time_out)

    def _time_out(self) -> None:
        self._timeouts += 1
        if self._timeouts > _RETRIES:
            self._end(f"segment {self._acknowledged + 1} of {self._count} was never acknowledged")
        else:
            self._sent = self._acknowledged
            self.push()

    def on_control(self, header: RMPPHeader) -> None:
        if header.type != _Type.ACK:
            self._end(f"the receiver ended the transfer with RMPP status {header.status}")
        elif self._acknowledged <= header.segment <= min(self._count, header.length_or_window):
            if header.segment > self._acknowledged:
                self._timeouts = 0
            self._acknowledged, self._window = header.segment, max(self._window, header.length_or_window)
            self._sent = max(self._sent, header.segment)
            if header.segment == self._count:
                self._end(None)
            elif self._sent < min(self._window, self._count):
                self.push()

    def cancel(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if self._rmpp.sending.get(self.key) is self:
            del self._rmpp.sending[self.key]

    def _end(self, failure: str | None) -> None:
        self.cancel()
        self._on_end(failure)


@dataclasses.dataclass
class _Assembly:
    first: Mad
    timer: Timer
    pieces: dict[int, bytes] = dataclasses.field(default_factory=dict)
    in_order: int = 0
    window: int = 1
    last: int | None = None


class RMPP:
    def __init__(self, port: "MadPort") -> None:
        self.port = port
        self.sending: dict[Key, Transfer] = {}
        self._receiving: dict[Key, _Assembly] = {}

    def send(self, mad: Mad, to: MadAddress, on_end: Callable[[str | None], None]) -> Transfer:
        transfer = Transfer(self, mad, to, on_end)
        if transfer.key in self.sending:  # a repeated request was answered twice: the first answer is under way
            self.port.scheduler.call_later(0, lambda: on_end(None))
        else:
            self.sending[transfer.key] = transfer
            transfer.push()
        return transfer

    def take_control(self, mad: Mad, sender: MadAddress) -> bool:
        """Pass an ACK, STOP or ABORT to the transfer that it concerns, if there is one."""
        header = RMPPHeader.unpack(mad.class_header)
        transfer = self.sending.get((sender.av.destination, mad.mgmt_class, mad.tid, not mad.is_response))
        if header.type == _Type.DATA or transfer is None:
            return False
        transfer.on_control(header)
        return True

    def assemble(self, mad: Mad, sender: MadAddress) -> Mad | None:
        """Take a segment. Returns the whole MAD when that completes it."""
        header, key = RMPPHeader.unpack(mad.class_header), _key(mad, sender)
        number, assembly = header.segment, self._receiving.get(key)
        if header.type != _Type.DATA or header.version != 1 or header.first != (number == 1):
            return None
        if assembly is None and header.first:
            self._receiving[key] = assembly = _Assembly(mad, self._forget_later(key, _RECEIVE_TIMEOUT))
        if assembly is None or not 0 < number <= assembly.window:
            return None
        before = assembly.in_order
        if number > before and assembly.last != before:
            padding = _PAYLOAD - header.length_or_window if header.last else 0
            assembly.pieces[number] = mad.data[: mad.capacity - padding] if 0 <= padding <= mad.capacity else mad.data
            if header.last:
                assembly.last = number
            while assembly.in_order + 1 in assembly.pieces and assembly.in_order != assembly.last:
                assembly.in_order += 1
        finished, window_full = assembly.in_order == assembly.last, assembly.in_order == assembly.window
        if window_full and not finished:
            assembly.window += _WINDOW
        if finished or window_full or number <= before or number == assembly.window or header.last:
            fields = {"type": _Type.ACK, "segment": assembly.in_order, "length_or_window": assembly.window}
            self.port.post(_framed(mad, b"", RESPONSE, **fields), sender)
        if assembly.in_order == before:
            return None
        assembly.timer.cancel()
        assembly.timer = self._forget_later(key, _CLEANUP_TIMEOUT if finished else _RECEIVE_TIMEOUT)
        if not finished:
            return None
        data = b"".join(assembly.pieces[number] for number in range(1, assembly.in_order + 1))
        assembly.pieces.clear()
        return dataclasses.replace(assembly.first, data=data)

    def _forget_later(self, key: Key, seconds: float) -> Timer:
        return self.port.scheduler.call_later(seconds, lambda: self._receiving.pop(key), background=True)
