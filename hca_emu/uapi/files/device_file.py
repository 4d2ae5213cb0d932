"""What the implementation of a file in /dev/infiniband is given, and what it has to supply."""

import contextlib
import errno
import fcntl
import os
import socket
import sys
import termios
from typing import TYPE_CHECKING

from ...errors import Refusal
from .. import libc, procfs
from ..schema import FD_MEMORY

if TYPE_CHECKING:
    from ...core.host import KernelHost
    from ..session import Session


class MustWait(Exception):
    """Try the call again once the file is readable. A descriptor with O_NONBLOCK gets EAGAIN."""


class CallingProcess:
    """The process that makes a call. After a fork, it need not be the one that opened the file."""

    def __init__(self, session: "Session") -> None:
        self.session = session
        self.other_fd = -1

    def _memory(self) -> int:
        fd = self.session.kernel.lent_fds.get((FD_MEMORY, self.session.space))
        if fd is None:
            why = f"{self.session} could not open /proc/self/mem"
            raise Refusal("use a device file", why, "mount /proc, and keep the process dumpable", errno=errno.EACCES)
        return fd

    def read(self, address: int, length: int) -> bytes:
        fd = self._memory()
        with contextlib.suppress(OSError, OverflowError):
            if len(data := os.pread(fd, length, address)) == length:
                return data
        raise _fault("read", address, length)

    def write(self, address: int, data: bytes) -> None:
        fd = self._memory()
        with contextlib.suppress(OSError, OverflowError):
            if os.pwrite(fd, data, address) == len(data):
                return
        raise _fault("write", address, len(data))

    def other_file(self, fd: int) -> "DeviceFile | None":
        """The file behind another of its descriptors, which this call may leave with nothing to read."""
        self.other_fd = fd
        with contextlib.suppress(OSError):
            return self.session.kernel.files.opened_as(os.stat(f"{procfs.descriptor_directory(self.session.pid)}/{fd}"))
        return None


def _fault(verb: str, address: int, length: int) -> Refusal:
    return Refusal(f"{verb} {length} bytes at {address:#x}", "that memory is not mapped", errno=errno.EFAULT)


class DeviceFile:
    """One opening of a device, which dup and fork share.

    No method may block. Each refuses with an OSError or, where that needs no explaining, returns a negative errno.
    """

    socket_type = socket.SOCK_STREAM

    def __init__(self, host: "KernelHost") -> None:
        self.host = host
        self.peer: socket.socket | None = None  # our end of the socket that the program has

    def wake(self) -> bool:
        """Call it whenever there is something new to read. Each call brings a fresh byte, for edge-triggered waits."""
        with contextlib.suppress(OSError):  # full, or closed
            return self.peer is not None and bool(self.peer.send(b"!", socket.MSG_NOSIGNAL))
        return False

    def sync_readiness(self, fd: int) -> None:
        """After a call, leave the program's end with one byte if the file is readable, and otherwise none."""
        spare = int.from_bytes(fcntl.ioctl(fd, termios.FIONREAD, bytes(4)), sys.byteorder) - self.readable
        if spare < 0:
            self.wake()
        elif spare:
            libc.discard(fd, spare)

    @property
    def is_opening(self) -> bool:
        """Whether open() is to block. Call wake() when that is over."""
        return False

    @property
    def readable(self) -> bool:
        """What poll says. It may turn false only during a call on the file."""
        return False

    def read(self, caller: CallingProcess, address: int, size: int) -> int:
        raise Refusal("read a device file", "this one has nothing to read")

    def write(self, caller: CallingProcess, address: int, size: int) -> int:
        raise Refusal("write to a device file", "this one takes no commands")

    def ioctl(self, caller: CallingProcess, address: int, request: int) -> int:
        raise Refusal(f"answer ioctl {request:#x}", "this device file does not know it", errno=errno.ENOTTY)

    def flush(self, caller: CallingProcess) -> None:
        """A process that opens device files is about to close a descriptor of this one. There may be others."""

    def close(self) -> None:
        """Its last descriptor has been closed."""
