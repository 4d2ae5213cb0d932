"""A MAD as the trace shows it."""

from typing import Any

from . import cm, sa  # noqa: F401  (importing them makes their layouts known)
from .mad.datagram import Mad, RMPPHeader

_RMPP_DATA = 1


def _shown(value: int | bytes) -> int | str:
    return value if isinstance(value, int) else (value if len(value) == 16 else value.rstrip(b"\0")).hex()


def _fields(mad: Mad) -> dict[str, Any]:
    fields: dict[str, int | bytes] = {}
    rmpp = RMPPHeader.unpack(mad.class_header) if mad.uses_rmpp else None
    if rmpp is not None:
        fields = {"rmpp_type": rmpp.type, "rmpp_segment": rmpp.segment, "rmpp_status": rmpp.status}
    # A later segment begins in the middle of a record.
    if mad.layout is not None and (rmpp is None or (rmpp.type == _RMPP_DATA and rmpp.first)):
        fields |= mad.read(mad.layout).fields()
    # Programs put addresses into private data.
    return {
        name: _shown(value)
        for name, value in fields.items()
        if name != "private_data" and (any(value) if isinstance(value, bytes) else value)
    }


def describe_mad(raw: bytes) -> tuple[Any, ...]:
    mad = Mad.unpack(raw)
    return str(mad), mad.mgmt_class, mad.method, mad.attribute, mad.modifier, mad.tid, mad.error, _fields(mad)
