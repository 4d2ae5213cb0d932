"""The typed binding to the C engine: its constants, and the calls that concern a whole fabric."""

import _thread
import functools
import os
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

from .raw import ffi as _ffi
from .raw import lib as _lib

ARENA_GIB: int = _lib.HCA_ARENA_GIB
AUDITED_SENDS: int = _lib.HCA_AUDITED_SENDS
CHANNEL_HANG_UP: int = _lib.HCA_CHANNEL_HANG_UP
DATA_CALLS_COUNTED: int = _lib.HCA_DATA_CALLS_COUNTED
FIRST_MULTICAST_LID: int = _lib.HCA_FIRST_MULTICAST_LID
GRH_SIZE: int = _lib.HCA_GRH_SIZE
INPROCESS_SPACE: int = _lib.HCA_INPROCESS_SPACE
MAX_PORTS: int = _lib.HCA_MAX_PORTS
MAX_SPACES: int = _lib.HCA_MAX_SPACES
MULTICAST_QPN: int = _lib.HCA_MULTICAST_QPN
NUMBERED_CALLSITE: int = _lib.HCA_NUMBERED_CALLSITE
PERMISSIVE_LID: int = _lib.HCA_PERMISSIVE_LID
NEVER: int = _lib.HCA_NEVER
PAGE_SIZE: int = _lib.HCA_PAGE_SIZE
PORT_CAPABILITIES_2: int = _lib.HCA_PORT_CAPABILITIES_2
SUPERVISOR_SPACE: int = _lib.HCA_SUPERVISOR_SPACE


class ClosedError(ValueError):
    """An object was used after it, or its fabric, was closed."""


class Cause(NamedTuple):
    """A copy of struct hca_cause. cause.h says what a, b, c and d hold for each code."""

    code: int
    status: int = 0
    on_response: int = 0
    attempts: int = 0
    node: int = 0
    qpn: int = 0
    a: int = 0
    b: int = 0
    c: int = 0
    d: int = 0
    region_length: int = 0

    @classmethod
    def read(cls, struct: Any) -> Self:
        return cls._make(getattr(struct, field) for field in cls._fields)


class Engine:
    """One open arena."""

    def __init__(self, seed: int, *, shared: bool, virtual_time: bool, latency_ns: int, is_ethernet: bool) -> None:
        actor = _lib.hca_open(_ffi.new("struct hca_fabric_attr *", (seed, shared, virtual_time, latency_ns)))
        if actor == _ffi.NULL:
            hint = f"It needs {_lib.HCA_ARENA_GIB} GiB of address space; `hca-emu doctor` checks the limits"
            raise OSError(_ffi.errno, f"cannot make a fabric: {os.strerror(_ffi.errno)}. {hint}")
        self.actor = _ffi.gc(actor, _lib.hca_close)
        self.shared = shared  # other processes may map the arena and act on it
        self.virtual_time = virtual_time  # the clock jumps from one deadline to the next, and packets take time
        self.is_ethernet = is_ethernet
        self.closed = False
        self.thread = 0
        self.claim()
        self.why = _ffi.new("struct hca_cause *")
        self.caller = _ffi.cast("struct hca_caller *", actor)  # who makes the next data verb from Python
        # What the numbers in a cause or a trace record are called: str() of each value.
        self.node_names: dict[int, object] = {}
        self.rule_names: list[object] = []
        self.eth_port_names: dict[int, object] = {}

    @functools.cached_property
    def actor(self) -> Any:
        """The instance attribute hides this until close(), so no call can reach a freed arena."""
        raise ClosedError("the fabric is closed")

    def claim(self) -> None:
        """In virtual time, refuse the calls of every thread but this one from now on."""
        self.thread = _thread.get_ident()
        if self.virtual_time:
            _lib.hca_bind_thread(self.actor)

    def require_own_thread(self) -> None:
        """Fail early on another thread, before a step that must not be left half done by a refused call."""
        if not self.closed:
            _lib.hca_now(self.actor)

    def require_open(self, what: str) -> None:
        if self.closed:
            raise ClosedError(f"cannot {what}: the fabric is closed")

    # Ports and routes

    def ports_left(self) -> int:
        return int(_lib.hca_ports_left(self.actor))

    def route(self, switches: list[int], destinations: list[tuple[int, int, int, int]]) -> None:
        """Fill these switches' forwarding tables with shortest paths. A destination is a struct hca_destination."""
        if not _lib.hca_route(self.actor, switches, len(switches), destinations, len(destinations)):
            raise MemoryError(f"no memory to route {len(switches)} switches")

    def route_generation(self) -> int:
        return int(_lib.hca_route_generation(self.actor))

    def invalidate_routes(self) -> None:
        _lib.hca_invalidate_routes(self.actor)

    def impair(self, loss: float, duplication: float, delay: float, max_delay_ns: int) -> None:
        _lib.hca_impair(self.actor, [(loss, duplication, delay, max_delay_ns)])

    def send_singly(self, singly: bool) -> None:
        _lib.hca_send_singly(self.actor, singly)

    # Programs

    def supervise(self) -> int:
        """Make the calling thread the supervisor. Returns the eventfd that wakes it."""
        _lib.hca_supervise(self.actor)
        return int(_lib.hca_wakeup_fd(self.actor))

    def shared_fds(self) -> tuple[int, int]:
        """The arena's, and the eventfd that wakes the supervisor."""
        return _lib.hca_arena_fd(self.actor), _lib.hca_wakeup_fd(self.actor)

    def set_fd(self, kind: int, number: int, fd: int) -> None:
        _lib.hca_lend_fd(self.actor, kind, number, fd)

    def create_space(self, pid: int, guard: int) -> int:
        """The number of a process's address space, or 0 if there is no room for it."""
        return int(_lib.hca_space_create(self.actor, pid, guard))

    def destroy_space(self, space: int) -> None:
        _lib.hca_space_destroy(self.actor, space)

    def has_exited(self, space: int) -> bool:
        """Whether that process ended of its own accord."""
        return bool(_lib.hca_space_has_exited(self.actor, space))

    def intercept_data_calls(self, calls: Iterable[int]) -> None:
        """Have programs ask the supervisor before each of these data verbs."""
        _lib.hca_intercept_data_calls(self.actor, sum(1 << call for call in calls))

    def data_call_counts(self, space: int) -> list[int]:
        return [_lib.hca_data_calls_counted(self.actor, space, call) for call in range(_lib.HCA_DATA_CALLS)]

    def callsite_text(self, number: int) -> bytes:
        return bytes(_ffi.string(_lib.hca_callsite_text(self.actor, number)))

    def audit_everything(self, everything: bool) -> None:
        _lib.hca_audit_everything(self.actor, everything)

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            (_ffi.release if self.shared else _lib.hca_free_arena)(vars(self).pop("actor"))
