"""How `hca-emu ctl` reaches the supervisor."""

import json
import os
import socket
from typing import Any

from . import SOCKET_VARIABLE
from .wire import MAX_MESSAGE_BYTES


def control(command: str, **arguments: object) -> Any:
    path = os.environ.get(SOCKET_VARIABLE)
    if not path:
        raise OSError("`hca-emu ctl` works only inside a run; try `hca-emu run -- bash`")
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
        try:
            connection.connect(path)
            connection.send(b"control\n" + json.dumps([command, arguments]).encode())
            reply, fds, _, _ = socket.recv_fds(connection, MAX_MESSAGE_BYTES, 1)
        except (ConnectionError, FileNotFoundError):
            reply, fds = b"", []
    if not fds:
        raise OSError(os.fsdecode(reply.partition(b"\n")[2]) or "the run that this process belongs to has ended")
    # The answer comes in a file, because a large fabric's status does not fit in a message.
    with open(fds[0], "rb") as answer:
        return json.load(answer)
