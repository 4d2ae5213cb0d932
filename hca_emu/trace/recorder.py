"""The events that come from Python and not from the engine. Trace.recorder is one of these while the trace is on."""

import enum
import errno
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .._engine import SUPERVISOR_SPACE, Cause
from .._engine.enums import MASK_BITS, MTU, Access, EventType, MigrationState, QPState
from ..errors import Postponed, Refusal
from ..errors.causes import name_in
from ..sim import Scheduler
from . import events
from .callers import Site
from .records import Decoder, short_callsite

if TYPE_CHECKING:
    from ..device.pools import Budget
    from ..verbs import AsyncEvent, Call
    from ..verbs.resource import Resource

_RETURNING = ("open_", "alloc_", "create_", "reg_", "query_", "get_", "rdma_create_", "rdma_get_")
_ADDRESSES = ("address", "iova")
_ENUMS: dict[str, type[enum.IntEnum]] = {
    "state": QPState,
    "cur_state": QPState,
    "path_mtu": MTU,
    "path_mig_state": MigrationState,
}


def _plain(value: Any) -> Any:
    """For JSON. No buffer's content and no object's address gets through."""
    if isinstance(value, enum.Enum):
        return value.name or 0
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, dict):
        return {str(name): _plain(field) for name, field in value.items()}
    if isinstance(value, bytes) and len(value) == 16:
        return value.hex()
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return {name: _plain(field) for name, field in value._asdict().items() if name not in _ADDRESSES}
    kind = type(value)
    has_name = kind.__module__.startswith("hca_emu.") and any("__str__" in vars(base) for base in kind.__mro__[:-1])
    return str(value) if has_name else kind.__name__


def _modifications(attributes: Any, mask: int) -> dict[str, Any]:
    shown: dict[str, Any] = {}
    for name in (keyword for keyword, bit in MASK_BITS.items() if mask & bit):
        if name in ("av", "alt_path"):
            av = attributes.av if name == "av" else attributes.alt_av
            shown[name] = {"dlid": av.dlid} | ({"dgid": bytes(av.dgid).hex()} if av.is_global else {})
        elif name != "cap":
            value = getattr(attributes, name)
            shown[name] = name_in(_ENUMS[name], value) if name in _ENUMS else value
    return shown


def _arguments(call: "Call") -> dict[str, Any]:
    given = call.arguments
    if given.keys() == {"attributes", "mask"}:
        given = _modifications(**given)
    shown = {name: _plain(value) for name, value in given.items()}
    if isinstance(access := given.get("access"), int):
        shown["access"] = "|".join(str(flag.name) for flag in Access if flag & access) or 0
    if call.process.space != SUPERVISOR_SPACE:
        return {name: value for name, value in shown.items() if name not in _ADDRESSES}
    return shown


def _result(call: "Call") -> Any:
    if call.name == "query_port" and call.result is not None:
        return {"state": call.result.state.name, "lid": call.result.lid}
    if call.name == "get_async_event" and call.result is not None:
        return f"{call.result.type} on {call.result.element}"
    if call.name == "open_device" or call.name.startswith("query_"):
        return _plain(call.result) if isinstance(call.result, int | bytes) else None
    return _plain(call.result)


class Recorder:
    def __init__(self, scheduler: Scheduler, decoder: Decoder, add: Callable[[events.TraceEvent], None]) -> None:
        self._scheduler = scheduler
        self._decoder = decoder
        self._add = add

    def _record(self, kind: Callable[..., events.TraceEvent], host: object, *fields: object) -> None:
        self._add(kind(self._scheduler.now_ns - self._scheduler.started_ns, str(host), *fields))

    def begin_call(self, call: "Call") -> None:
        if not call.name.startswith(_RETURNING):
            self._call(call)

    def end_call(self, call: "Call") -> None:
        error = call.error
        if isinstance(error, Refusal) and not isinstance(error, Postponed):
            code = errno.errorcode[error.errno]
            self._record(events.Refused, self._host(call), call.name, code, str(error), self._here())
        elif error is None and call.name.startswith(_RETURNING):
            self._call(call)

    def _host(self, call: "Call") -> object:
        return call.target if call.name == "open_device" else getattr(call.target, "device", None) or call.process.host

    def _here(self) -> str | None:
        return short_callsite(self._decoder.callers.here())

    def _call(self, call: "Call") -> None:
        target = call.target
        name = (
            target.name if call.name == "open_device" else target.device.name if hasattr(target, "resources") else None
        )
        what = call.name, name or _plain(target), _arguments(call), _result(call)
        self._record(events.VerbCall, self._host(call), str(call.process), *what, self._here())

    def async_event(self, device: object, event: "AsyncEvent", cause: Cause) -> None:
        explanation = self._decoder.without_address(event.explain(), cause) if cause.code else None
        self._record(events.AsyncEventRaised, device, event.type.name, str(event.element), explanation)

    def device_event(self, device: object, kind: EventType, element: object) -> None:
        self._record(events.AsyncEventRaised, device, kind.name, str(element), None)

    def pool(self, host: object, pool: "Budget") -> None:
        self._record(events.PoolChange, host, pool.name, pool.used, pool.limit)

    def log(self, host: object, text: str, level: str) -> None:
        self._record(events.KernelLogLine, host, text, level)

    def sm_state(self, old: str, new: str) -> None:
        self._record(events.SMStateChange, "", old, new)

    def qp_closed_with_owner(self, qp: "Resource") -> None:
        """Closing a PD, a CQ or a context destroys its QPs with no destroy_qp call, so record one."""
        self._record(events.VerbCall, qp.device, str(qp.context.process), "destroy_qp", str(qp), {}, None, self._here())

    def fault(self, host: object, fault: object) -> None:
        self._record(events.FaultFired, host, str(fault), None)

    def finding(self, host: object, name: str, explanation: str, site: Site) -> None:
        self._record(events.FindingReported, host, name, explanation, short_callsite(site))

    def note(self, host: object, text: str) -> None:
        self._record(events.Note, host, text)
