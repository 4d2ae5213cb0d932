"""Names of management datagrams, as the bits of their common header."""

from collections.abc import Iterator, Mapping

from ..core import cm, sa  # noqa: F401 (they declare their records)
from ..core.mad import Method, MgmtClass, Record
from ..errors import Refusal, check_range
from .options import choose

_CLASSES = {"sm": MgmtClass.SMP, "sa": MgmtClass.SA, "perf": MgmtClass.PERFORMANCE, "cm": MgmtClass.CM}
_METHODS = {method.name.title().replace("_", ""): method.value for method in Method}
_CLASS_AT, _METHOD_AT, _ATTRIBUTE_AT = 1, 3, 16


def _number(what: str, noun: str, name: str | int, names: Mapping[str, int], highest: int) -> int:
    if isinstance(name, str) and not name[:1].isdigit():
        return names[choose(what, noun, name, names)]
    try:
        return check_range(what, noun, int(name, 0) if isinstance(name, str) else name, 0, highest)
    except ValueError:
        raise Refusal(what, f"the {noun} {name!r} is neither a name nor a number") from None


def _attributes(mgmt_class: int) -> dict[str, int]:
    """A name need not repeat its class, as SAClassPortInfo does."""
    records = (record for record in Record.known.values() if record.mgmt_class == mgmt_class)
    return {record.__name__.removeprefix("SA").removeprefix("Perf"): record.attribute for record in records}


def header_patterns(what: str, mad: str | bool | type[Record], method: str | int | None) -> Iterator[dict[int, int]]:
    """For each class that `mad` stands for, the bytes that a header must have, by offset."""
    pattern = {} if method is None else {_METHOD_AT: _number(what, "MAD method", method, _METHODS, 0xFF)}
    if mad is True:
        yield pattern
        return
    if isinstance(mad, type) and issubclass(mad, Record):
        mad = f"{'sm' if mad.mgmt_class == MgmtClass.SMP else mad.mgmt_class}.{mad.attribute}"
    class_name, _, attribute = str(mad).partition(".")
    number = _number(what, "MAD class", class_name, _CLASSES, 0xFF)
    if attribute:
        code = _number(what, "MAD attribute", attribute, _attributes(number), 0xFFFF)
        pattern |= enumerate(code.to_bytes(2), _ATTRIBUTE_AT)
    yield pattern | {_CLASS_AT: number}
    if number == MgmtClass.SMP and not class_name[:1].isdigit():
        yield pattern | {_CLASS_AT: MgmtClass.DIRECTED_SMP}
