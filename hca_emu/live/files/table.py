"""The open device files of a run. Each is a socket that holds a byte while the file is readable."""

import contextlib
import errno
import fcntl
import functools
import os
import socket
import sys
import termios

from ...errors import Refusal
from ...fabric import Host
from ..loop import Loop
from ..session import Session
from ..wire import Reply
from .device_file import Caller, DeviceFile, MustWait
from .mirror import Mirror
from .sysfs import tree_of
from .tree import Special, resolve


class Files:
    def __init__(self, loop: Loop, directory: str) -> None:
        self._loop = loop
        self.mirror = Mirror(directory)
        self._open: dict[tuple[int, int], DeviceFile] = {}  # by the device and inode of the program's end

    def opened_as(self, status: os.stat_result) -> DeviceFile | None:
        return self._open.get((status.st_dev, status.st_ino))

    def open(self, session: Session, host: Host, path: str, flags: int) -> int:
        """Returns the program's end. None of it is kept here, so that its last close is a hang-up."""
        _, node = resolve(tree_of(host), path, follow=True)
        if not isinstance(node, Special):
            raise Refusal(f"open {path}", "it is no device file", errno=errno.ENXIO)
        file = node.open(Caller(session), flags)
        try:
            ours, theirs = socket.socketpair()
        except OSError:
            file.close()
            raise
        ours.setblocking(False)
        status = os.fstat(theirs.fileno())
        key = status.st_dev, status.st_ino
        self._open[key] = file
        file.wake = functools.partial(_send_token, ours)
        self._loop.watch(ours.fileno(), lambda: self._listen(key, ours))
        return theirs.detach()

    def _listen(self, key: tuple[int, int], ours: socket.socket) -> None:
        with contextlib.suppress(ConnectionError):
            if ours.recv(1 << 16):  # written behind the shim's back
                return
        self._loop.unwatch(ours.fileno())
        ours.close()
        self._open.pop(key).close()

    def use(self, session: Session, fd: int, operation: str, address: int, size: int) -> Reply:
        """`fd` is the program's end, on loan."""
        file = self.opened_as(os.fstat(fd))
        if file is None:
            raise Refusal(f"{operation} a device file", "it is not one of this run's", errno=errno.EBADF)
        caller, result = Caller(session), 0
        try:
            if operation == "flush":
                file.flush(caller)
            elif operation != "settle":
                result = {"read": file.read, "write": file.write, "ioctl": file.ioctl}[operation](caller, address, size)
        except MustWait:
            return Reply({"must_wait": True})
        finally:
            _settle(file, fd)
        touched = {} if caller.other_fd is None else {"touched_another": True, "other_fd": caller.other_fd}
        return Reply({"result": result, **touched})


def _send_token(ours: socket.socket) -> None:
    """Each piece of news brings a fresh byte, for those who wait edge-triggered."""
    with contextlib.suppress(OSError):  # full, or closed
        ours.send(b"!", socket.MSG_NOSIGNAL)


def _settle(file: DeviceFile, fd: int) -> None:
    spare = int.from_bytes(fcntl.ioctl(fd, termios.FIONREAD, bytes(4)), sys.byteorder) - file.readable
    if spare < 0:
        file.wake()
    elif spare:
        with contextlib.suppress(BlockingIOError):
            os.preadv(fd, [bytearray(spare)], -1, os.RWF_NOWAIT)
