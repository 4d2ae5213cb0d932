"""Names of management datagrams, as the bits of their common header."""

from collections.abc import Iterator

from ..errors import Refusal, check_range
from .options import choose

_SMP = {
    "Notice": 0x02,
    "NodeDescription": 0x10,
    "NodeInfo": 0x11,
    "SwitchInfo": 0x12,
    "GUIDInfo": 0x14,
    "PortInfo": 0x15,
    "PKeyTable": 0x16,
    "SMInfo": 0x20,
}
_SA = {"ClassPortInfo": 0x01, "NodeRecord": 0x11, "PortInfoRecord": 0x12, "PathRecord": 0x35, "MCMemberRecord": 0x38}
_CM = dict(
    zip(("REQ", "MRA", "REJ", "REP", "RTU", "DREQ", "DREP", "SIDR_REQ", "SIDR_REP"), range(0x10, 0x19), strict=True)
)
_PERF = {"ClassPortInfo": 0x01, "PortCounters": 0x12, "PortCountersExtended": 0x1D}
_CLASSES = {"sm": ((0x01, 0x81), _SMP), "sa": ((0x03,), _SA), "perf": ((0x04,), _PERF), "cm": ((0x07,), _CM)}
_METHODS = {"Get": 1, "Set": 2, "Send": 3, "Trap": 5, "GetTable": 0x12, "Delete": 0x15, "GetResp": 0x81}
_METHODS |= {"GetTableResp": 0x92, "DeleteResp": 0x95}
_CLASS_AT, _METHOD_AT, _ATTRIBUTE_AT = 1, 3, 16


def _number(what: str, noun: str, name: str | int, names: dict[str, int], highest: int) -> int:
    if isinstance(name, str) and not name[:1].isdigit():
        return names[choose(what, noun, name, names)]
    try:
        return check_range(what, noun, int(name, 0) if isinstance(name, str) else name, 0, highest)
    except ValueError:
        raise Refusal(what, f"the {noun} {name!r} is neither a name nor a number") from None


def header_patterns(what: str, mad: str | bool, method: str | int | None) -> Iterator[dict[int, int]]:
    """For each class that `mad` stands for, the bytes that a header must have, by offset."""
    pattern = {} if method is None else {_METHOD_AT: _number(what, "MAD method", method, _METHODS, 0xFF)}
    if mad is True:
        yield pattern
        return
    class_name, _, attribute = str(mad).partition(".")
    attributes: dict[str, int] = {}
    if class_name[:1].isdigit():
        classes: tuple[int, ...] = (_number(what, "MAD class", class_name, {}, 0xFF),)
    else:
        classes, attributes = _CLASSES[choose(what, "MAD class", class_name, _CLASSES)]
    if attribute:
        pattern |= enumerate(_number(what, "MAD attribute", attribute, attributes, 0xFFFF).to_bytes(2), _ATTRIBUTE_AT)
    for number in classes:
        yield pattern | {_CLASS_AT: number}
