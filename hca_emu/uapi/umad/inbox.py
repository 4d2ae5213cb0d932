"""What the supervisor has for a umad file's readers."""

from collections import deque
from collections.abc import Callable

from ...sim import Scheduler, Timer

_MAX_UNSOLICITED = 200_000  # as in Linux
_MAX_TOKENS = 32
_FULL_SOCKET_SECONDS = 0.05


class Inbox:
    """A reader takes a token out of the file's socket before it asks for a packet, so there is never one too many."""

    def __init__(self, scheduler: Scheduler, send_token: Callable[[], bool]) -> None:
        self.packets: deque[bytes] = deque()
        self._is_broken = False
        self._scheduler, self._send_token = scheduler, send_token
        self._tokens = 0
        self._retry: Timer | None = None

    def put(self, packet: bytes, *, is_solicited: bool = True) -> None:
        if is_solicited or len(self.packets) < _MAX_UNSOLICITED:
            self.packets.append(packet)
            self._top_up()

    def spend_token(self) -> None:
        """Call it after each read, whether or not that took a packet."""
        self._tokens = max(self._tokens - 1, 0)
        self._top_up()

    def stay_readable(self) -> None:
        self._is_broken = True
        self._top_up()

    def close(self) -> None:
        if self._retry is not None:
            self._retry.cancel()

    def _top_up(self) -> None:
        wanted = _MAX_TOKENS if self._is_broken else min(len(self.packets), _MAX_TOKENS)
        while self._tokens < wanted and self._send_token():
            self._tokens += 1
        if wanted and not self._tokens:  # the socket is full of the firmware's answers, which are read behind our back
            self.close()
            self._retry = self._scheduler.call_later(_FULL_SOCKET_SECONDS, self._top_up)
