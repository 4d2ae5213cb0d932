"""Runs as a script inside a run. It opens a device, tries both ways into its memory, and prints those that work."""

import ctypes
import os
import resource
import sys
from collections.abc import Callable

_MARK = b"written"

libraries = ctypes.CDLL(None, use_errno=True)
libraries.ibv_get_device_list.restype = ctypes.POINTER(ctypes.c_void_p)
libraries.ibv_open_device.restype = ctypes.c_void_p
target = ctypes.create_string_buffer(len(_MARK))


def by_pid() -> Callable[[], object]:
    source = ctypes.create_string_buffer(_MARK)
    near, far = ((ctypes.c_size_t * 2)(ctypes.addressof(each), len(_MARK)) for each in (source, target))
    one, no_flags, pid = ctypes.c_ulong(1), ctypes.c_ulong(0), os.getpid()
    return lambda: source and libraries.process_vm_writev(pid, near, one, far, one, no_flags)


def by_descriptor() -> Callable[[], object]:
    fd = os.open("/proc/self/mem", os.O_RDWR)
    return lambda: os.pwrite(fd, _MARK, ctypes.addressof(target))


def works(way: Callable[[], Callable[[], object]]) -> bool:
    """A child writes, since that tests Yama's permission, and a sandbox may kill the process that tries."""
    ctypes.memset(target, 0, len(target))
    try:
        write = way()
    except OSError:
        return False
    if not (child := os.fork()):
        try:
            write()
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    return target.raw == _MARK


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    devices = libraries.ibv_get_device_list(None)
    if not devices or not libraries.ibv_open_device(ctypes.c_void_p(devices[0])):
        sys.exit(f"a program could not open a device: {os.strerror(ctypes.get_errno())}")
    print(*(way.__name__ for way in (by_pid, by_descriptor) if works(way)))
