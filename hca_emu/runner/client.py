"""How `hca-emu ctl` reaches the supervisor."""

import json
import os
import socket
from collections.abc import Callable, Sequence
from typing import Any

from . import SOCKET_VARIABLE

# The framing of hca/schema.h. Reading that would load the engine, and slow the start of every `hca-emu ctl`.
_BEFORE_BODY = b"\0control\0\0"
_STATUS_BYTES = 8


class RunEnded(OSError):
    def __init__(self) -> None:
        super().__init__("the run that this process belongs to has ended")


class Client:
    """By default, of the run that this process is in. `on_end` may raise something more telling than RunEnded."""

    def __init__(self, path: str | None = None, on_end: Callable[[], None] = lambda: None) -> None:
        self._on_end = on_end
        self._path = path or os.environ.get(SOCKET_VARIABLE, "")
        if not self._path:
            raise OSError("`hca-emu ctl` works only inside a run; try `hca-emu run -- bash`")

    def ask(self, command: str, **arguments: object) -> Any:
        __tracebackhide__ = True
        try:
            return _exchange(self._path, command, arguments)
        except RunEnded:
            self._on_end()
            raise

    def change(self, command: str, **arguments: object) -> Any:
        """Returns once the subnet manager has caught up, which takes it a fraction of a millisecond."""
        answer = self.ask(command, **arguments)
        while self.ask("is_busy"):
            pass
        return answer

    def wait(self, condition: str, timeout: float, pids: Sequence[int] = (), **arguments: object) -> Any:
        answer = self.ask("wait", condition=condition, timeout=timeout, pids=pids, arguments=arguments)
        for outcome, error in ("timeout", TimeoutError), ("ended", ProcessLookupError), ("refused", OSError):
            if outcome in answer:
                raise error(answer[outcome])
        return answer["found"]


def _exchange(path: str, command: str, arguments: dict[str, object]) -> Any:
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
        try:
            connection.connect(path)
            connection.send(_BEFORE_BODY + json.dumps([command, arguments]).encode())
            reply, fds, _, _ = socket.recv_fds(connection, 1 << 16, 1)
        except (ConnectionError, FileNotFoundError):
            reply, fds = b"", []
    if not fds:
        raise OSError(os.fsdecode(reply[_STATUS_BYTES:])) if reply else RunEnded()
    # The answer comes in a file, because a large fabric's status does not fit in a message. A wait's comes later.
    with open(fds[0], "rb") as answer:
        if not (text := answer.read()):
            raise RunEnded
    return json.loads(text)
