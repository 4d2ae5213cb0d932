"""What a path and a multicast group share: frames wait for the SA's answer, which then gives an address handle."""

from typing import TYPE_CHECKING

from ... import AddressHandle
from .packets import LinkAddress

if TYPE_CHECKING:
    from .interface import Interface

_MAX_WAITING = 3


class PendingFrames:
    """The few frames that may wait for a path, a group or a connection. Later ones are dropped."""

    def __init__(self, interface: "Interface") -> None:
        self._stats = interface.stats
        self._frames: list[tuple[bytes, LinkAddress]] = []

    def add(self, frame: bytes, to: LinkAddress) -> None:
        if len(self._frames) < _MAX_WAITING:
            self._frames.append((frame, to))
        else:
            self._stats.tx_dropped += 1

    def take(self) -> list[tuple[bytes, LinkAddress]]:
        frames, self._frames = self._frames, []
        return frames

    def drop(self) -> None:
        self._stats.tx_dropped += len(self.take())


class Route:
    def __init__(self, interface: "Interface", gid: bytes) -> None:
        self.interface, self.gid = interface, gid
        self.ah: AddressHandle | None = None
        self.error: OSError | None = None  # of the latest attempt
        self.waiting = PendingFrames(interface)

    def send(self, frame: bytes, to: LinkAddress) -> None:
        if self.ah is None:
            self.waiting.add(frame, to)
        else:
            self.interface.send_datagram(frame, self.ah, to.qp_num)

    def send_waiting(self) -> None:
        for frame, to in self.waiting.take():
            self.send(frame, to)

    def drop_handle(self) -> None:
        if self.ah is not None:
            self.ah.close_with_users()
            self.ah = None
