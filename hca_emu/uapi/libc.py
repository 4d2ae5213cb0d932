"""System calls that Python lacks, or has only when built against a recent glibc, which conda's is not."""

import ctypes
import os
import socket
from collections.abc import Iterable

_SYS_PIDFD_OPEN = 434  # on x86-64 and Arm alike; glibc has a function for it only from 2.36
_MFD_CLOEXEC = 1
_SIGSET_BYTES = 128

_libc = ctypes.CDLL(None, use_errno=True)


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def pidfd_open(pid: int) -> int:
    return _checked(_libc.syscall(*map(ctypes.c_long, (_SYS_PIDFD_OPEN, pid, 0))))


def memfd_create(name: str) -> int:
    return _checked(_libc.memfd_create(name.encode(), _MFD_CLOEXEC))


def signalfd(numbers: Iterable[int]) -> int:
    mask = ctypes.create_string_buffer(_SIGSET_BYTES)
    for number in numbers:
        _libc.sigaddset(mask, number)
    return _checked(_libc.signalfd(-1, mask, os.O_CLOEXEC | os.O_NONBLOCK))


def prctl(option: int, value: int) -> None:
    _libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def unshare(flags: int) -> None:
    _checked(_libc.unshare(flags))


def discard(fd: int, size: int) -> None:
    """Drop up to `size` bytes from a socket without waiting, and without changing flags that a program shares."""
    _libc.recv(fd, ctypes.create_string_buffer(size), ctypes.c_size_t(size), socket.MSG_DONTWAIT)


def remove_tree(path: str) -> None:
    """A file, a link, or a directory with all that it holds. shutil is slow to import."""
    try:
        os.unlink(path)
    except IsADirectoryError:
        for name in os.listdir(path):
            remove_tree(os.path.join(path, name))
        os.rmdir(path)
