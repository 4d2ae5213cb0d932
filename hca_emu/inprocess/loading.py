"""Putting the shim in front of libibverbs, in a process that is already running."""

import atexit
import ctypes
import functools
import os
import sys
from collections.abc import Callable
from typing import TypeVar

from .._engine.raw import ffi
from ..core.host import KernelHost
from ..errors import NeedsLiveFabric
from ..sim import Task
from ..uapi.shim import find_shim
from . import callbacks
from .guest import Guest

T = TypeVar("T")

_TOO_LATE = """\
it is too late to load hca-emu's libibverbs.
  Why: {culprit} is already bound to the real one, and would not see the fabric.
  Fix: set `hca_shim = true` in pytest's configuration, or call hca_emu.load_shim() before importing pyverbs or \
loading your library."""


def load_shim() -> None:
    _embed()


@functools.cache
def _embed() -> bool:
    """False in a live run, which has loaded the shim for its own fabric."""
    if _is_loaded(find_shim()):
        return False
    if _is_loaded("libibverbs.so.1"):
        raise RuntimeError(_TOO_LATE.format(culprit="pyverbs" if "pyverbs" in sys.modules else "a loaded library"))
    embed = ctypes.CDLL(find_shim(), os.RTLD_GLOBAL).hca_shim_embed
    embed.argtypes, embed.restype = [ctypes.c_void_p], None
    embed(int(ffi.cast("uintptr_t", callbacks.EMBEDDER)))
    atexit.register(embed, None)
    os.register_at_fork(after_in_child=lambda: embed(None))
    return True


def _is_loaded(soname: str) -> bool:
    try:
        ctypes.CDLL(soname, os.RTLD_NOLOAD)
    except OSError:
        return False
    return True


def spawn(host: KernelHost, function: Callable[[], T], name: str, daemon: bool) -> Task[T]:
    engine = host.fabric.engine
    engine.require_open(f"start {name}")
    engine.require_own_thread()
    if engine.shared or not _embed():
        raise NeedsLiveFabric(f"run {name} in virtual time", "this process is part of a live run, whose fabric it uses")
    return Guest.of(host.fabric).spawn(host, function, name, daemon)
