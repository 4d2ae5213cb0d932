"""Lets a test process that is root be an ordinary user for a while, with everything that it starts."""

import contextlib
import ctypes
import functools
import os
import stat
import sys
from pathlib import Path

NOBODY = 65534
STARTED_AS_ROOT = os.getuid() == 0
CHECKOUT = Path(__file__).resolve().parents[2]

_CLONE_NEWNS, _MS_BIND, _MS_REC, _MS_PRIVATE, _MNT_DETACH = 0x20000, 0x1000, 0x4000, 0x40000, 2
_libc = ctypes.CDLL(None, use_errno=True)


def _call(name, *arguments):
    if _libc[name](*(os.fsencode(each) if isinstance(each, str | Path) else each for each in arguments)):
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")


def _become(uid):
    os.setresuid(0, 0, 0)
    os.setresgid(uid, uid, 0)
    os.setresuid(uid, uid, 0)  # The saved id is the way back, and does not survive an exec.


@contextlib.contextmanager
def acting_as(uid):
    before = os.getuid()
    _become(uid)
    try:
        yield
    finally:
        _become(before)


def _closed_parent(path):
    return next((parent for parent in reversed(path.parents) if not parent.stat().st_mode & stat.S_IXOTH), None)


@functools.cache
def _shut_in():
    """What the tests need from behind a directory that others cannot enter, such as /root."""
    needed = {*CHECKOUT.iterdir(), Path(sys.prefix), Path(sys.base_prefix)}
    return {path: closed for path in sorted(needed) if path.exists() and (closed := _closed_parent(path))}


def prepare():
    """Raises OSError if the checkout is out of an ordinary user's reach, and root here may not mount."""
    if _shut_in():
        _call("unshare", _CLONE_NEWNS)
        _call("mount", None, "/", None, ctypes.c_ulong(_MS_REC | _MS_PRIVATE), None)
    os.setgroups([])


@contextlib.contextmanager
def checkout_within_reach():
    """In this process's own mount namespace, cover each closed directory with an open one that has what is needed."""
    with contextlib.ExitStack() as undo:
        originals = {path: os.open(path, os.O_PATH) for path in _shut_in()}
        for closed in set(_shut_in().values()):
            _call("mount", "tmpfs", closed, "tmpfs", ctypes.c_ulong(0), "mode=755")
            undo.callback(_call, "umount2", closed, _MNT_DETACH)
        for path, fd in originals.items():
            undo.callback(os.close, fd)
            original = Path(f"/proc/self/fd/{fd}")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.mkdir(exist_ok=True) if original.is_dir() else path.touch()
            _call("mount", original, path, None, ctypes.c_ulong(_MS_BIND | _MS_REC), None)
        yield
