"""The binding to the C engine. Its cffi objects stay inside hca_emu."""

import _thread
import functools
import os
from typing import Any, NamedTuple, Self

from ._binding import ffi, lib

__all__ = ["NEVER", "PAGE_SIZE", "SUPERVISOR_SPACE", "Cause", "ClosedError", "Engine", "ffi", "lib"]

NEVER: int = lib.HCA_NEVER
PAGE_SIZE: int = lib.HCA_PAGE_SIZE
SUPERVISOR_SPACE: int = lib.HCA_SUPERVISOR_SPACE


class ClosedError(ValueError):
    """An object was used after it, or its fabric, was closed."""


class Cause(NamedTuple):
    """A copy of struct hca_cause. cause.h says what a, b, c and d hold for each code."""

    code: int
    status: int = 0
    on_answer: int = 0
    attempts: int = 0
    node: int = 0
    qpn: int = 0
    a: int = 0
    b: int = 0
    c: int = 0
    d: int = 0
    extent: int = 0

    @classmethod
    def read(cls, struct: Any) -> Self:
        return cls._make(getattr(struct, field) for field in cls._fields)


class Engine:
    """One open arena."""

    def __init__(self, seed: int, *, shared: bool, virtual_time: bool, latency_ns: int, is_ethernet: bool) -> None:
        actor = lib.hca_open(ffi.new("struct hca_fabric_attr *", (seed, shared, virtual_time, latency_ns)))
        if actor == ffi.NULL:
            hint = f"It needs {lib.HCA_ARENA_GIB} GiB of address space; `hca-emu doctor` checks the limits"
            raise OSError(ffi.errno, f"cannot make a fabric: {os.strerror(ffi.errno)}. {hint}")
        self.actor = ffi.gc(actor, lib.hca_close)
        self.shared = shared  # other processes may map the arena and act on it
        self.virtual_time = virtual_time  # the clock jumps from one deadline to the next, and packets take time
        self.is_ethernet = is_ethernet
        self.closed = False
        self.thread = 0
        self.claim()
        self.why = ffi.new("struct hca_cause *")
        # What the numbers in a cause or a trace record are called: str() of each value.
        self.node_names: dict[int, object] = {}
        self.rule_names: list[object] = []
        self.eth_port_names: dict[int, object] = {}

    @functools.cached_property
    def actor(self) -> Any:
        """The instance attribute hides this until close(), so no call can reach a freed arena."""
        raise ClosedError("the fabric is closed")

    def claim(self) -> None:
        """Keep a simulation from every thread but the caller."""
        self.thread = _thread.get_ident()
        if self.virtual_time:
            lib.hca_claim(self.actor)

    def require_own_thread(self) -> None:
        """For a step that must not be left half done. The binding refuses each single call by itself."""
        if not self.closed:
            lib.hca_now(self.actor)

    def require_open(self, what: str) -> None:
        if self.closed:
            raise ClosedError(f"cannot {what}: the fabric is closed")

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            (ffi.release if self.shared else lib.hca_shut)(vars(self).pop("actor"))
