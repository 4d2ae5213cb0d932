"""How a Call appears in the trace."""

import enum
import errno
from typing import TYPE_CHECKING, Any

from .._engine import SUPERVISOR_SPACE
from .._engine.enums import MASK_BITS, MTU, Access, MigrationState, QPState
from ..errors import Postponed, Refusal
from ..errors.causes import name_in

if TYPE_CHECKING:
    from ..trace.recorder import Recorder
    from .calls import Call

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


def trace_begin(recorder: "Recorder", call: "Call") -> None:
    if not call.name.startswith(_RETURNING):
        _trace(recorder, call)


def trace_end(recorder: "Recorder", call: "Call") -> None:
    error = call.error
    if isinstance(error, Refusal) and not isinstance(error, Postponed):
        recorder.refused(_host(call), call.name, errno.errorcode[error.errno], str(error))
    elif error is None and call.name.startswith(_RETURNING):
        _trace(recorder, call)


def _host(call: "Call") -> object:
    return call.target if call.name == "open_device" else getattr(call.target, "device", None) or call.process.host


def _trace(recorder: "Recorder", call: "Call") -> None:
    target = call.target
    name = target.name if call.name == "open_device" else target.device.name if hasattr(target, "resources") else None
    recorder.verb(_host(call), call.process, call.name, name or _plain(target), _arguments(call), _result(call))
