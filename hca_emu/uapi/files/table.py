"""The open device files of a run. Each is a socket that holds a byte while the file is readable."""

import contextlib
import errno
import os
import socket
import struct

from ...core.host import KernelHost
from ...errors import Refusal
from ..schema import DEVICE_FILE_TAG, Reply
from ..session import Poller, Session
from .device_file import CallingProcess, DeviceFile, MustWait
from .mirror import Mirror
from .sysfs import tree_of
from .tree import Special, resolve


class Files:
    def __init__(self, poller: Poller, directory: str) -> None:
        self._poller = poller
        self.mirror = Mirror(directory)
        self._open: dict[tuple[int, int], DeviceFile] = {}  # by the device and inode of the program's end

    def opened_as(self, status: os.stat_result) -> DeviceFile | None:
        return self._open.get((status.st_dev, status.st_ino))

    def open(self, session: Session, host: KernelHost, path: str, flags: int) -> Reply:
        """Gives the program its end. None of it is kept here, so that its last close is a hang-up."""
        _, node = resolve(tree_of(host), path, follow=True)
        if not isinstance(node, Special):
            raise Refusal(f"open {path}", "it is no device file", errno=errno.ENXIO)
        file = node.open(CallingProcess(session), flags)
        try:
            ours, theirs = socket.socketpair(type=file.socket_type)
        except OSError:
            file.close()
            raise
        ours.setblocking(False)
        status = os.fstat(theirs.fileno())
        key = status.st_dev, status.st_ino
        tag = struct.pack("ll", DEVICE_FILE_TAG << 32 | os.makedev(node.major, node.minor), 0)
        theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, tag)
        self._open[key] = file
        file.peer = ours
        self._poller.watch(ours.fileno(), lambda: self._listen(key, ours))
        return Reply({"must_wait": file.is_opening}, fds=[theirs.detach()], gives_fds=True)

    def _listen(self, key: tuple[int, int], ours: socket.socket) -> None:
        with contextlib.suppress(ConnectionError):
            if ours.recv(1 << 16):  # written behind the shim's back
                return
        self._poller.unwatch(ours.fileno())
        ours.close()
        self._open.pop(key).close()

    def use(self, session: Session, fd: int, operation: str, address: int, size: int) -> Reply:
        """`fd` is the program's end, on loan."""
        file = self.opened_as(os.fstat(fd))
        if file is None:
            raise Refusal(f"{operation} a device file", "it is not one of this run's", errno=errno.EBADF)
        caller, result, must_wait = CallingProcess(session), 0, False
        try:
            if operation == "flush":
                file.flush(caller)
            elif operation == "finish_opening":
                must_wait = file.is_opening
            elif operation != "sync":
                result = getattr(file, operation)(caller, address, size)
        except MustWait:
            must_wait = True
        finally:
            file.sync_readiness(fd)
        return Reply({"must_wait": must_wait, "result": result, "other_fd": caller.other_fd})
