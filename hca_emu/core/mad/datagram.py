"""A management datagram: the common header, the header of its class, and data."""

import dataclasses
import enum
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple, Self, TypeVar

from ..._engine import PERMISSIVE_LID
from ...errors import Refusal
from ...verbs import AddressVector
from .record import Bits, Record, Reserved

R = TypeVar("R", bound=Record)

MAD_SIZE = 256
GSI_QKEY = 0x80010000
RESPONSE = 0x80
VENDOR_CLASSES_WITH_OUI = range(0x30, 0x50)
_COMMON = struct.Struct(">BBBBHHQH2xI")
_SMP_DATA = 64
_INBOUND = 0x8000  # the direction bit of a directed-route SMP


class MgmtClass(enum.IntEnum):
    """The management classes that have names here. Any other may be given as a number."""

    SMP = 0x01
    SA = 0x03
    PERFORMANCE = 0x04
    DEVICE_MANAGEMENT = 0x06
    CM = 0x07
    DEVICE_ADMINISTRATION = 0x10
    BIS = 0x12
    DIRECTED_SMP = 0x81


class Method(enum.IntEnum):
    """The method in a MAD's header. A response has the top bit set."""

    GET = 0x01
    SET = 0x02
    SEND = 0x03
    TRAP = 0x05
    REPORT = 0x06
    TRAP_REPRESS = 0x07
    GET_TABLE = 0x12
    DELETE = 0x15
    GET_RESP = 0x81
    REPORT_RESP = 0x86
    GET_TABLE_RESP = 0x92
    DELETE_RESP = 0x95


class Status(enum.IntEnum):
    """The status in a response. The codes from NO_RESOURCES on are the SA's."""

    OK = 0
    BUSY = 0x01
    REDIRECT = 0x02
    BAD_VERSION = 0x04
    UNSUPPORTED_METHOD = 0x08
    UNSUPPORTED_ATTRIBUTE = 0x0C
    INVALID_VALUE = 0x1C
    NO_RESOURCES = 0x100
    REQUEST_INVALID = 0x200
    NO_RECORDS = 0x300
    TOO_MANY_RECORDS = 0x400
    INVALID_GID = 0x500
    INSUFFICIENT_COMPONENTS = 0x600
    REQUEST_DENIED = 0x700


class RMPPHeader(Record):
    version = Bits(8)
    type = Bits(8)
    response_time = Bits(5)
    last = Bits(1)
    first = Bits(1)
    active = Bits(1)
    status = Bits(8)
    segment = Bits(32)
    length_or_window = Bits(32)


class SAHeader(RMPPHeader):
    sm_key = Bits(64)
    attribute_offset = Bits(16)  # from one record to the next, in units of 8 bytes
    _1 = Reserved(16)
    component_mask = Bits(64)


class VendorHeader(RMPPHeader):
    _1 = Reserved(8)
    oui = Bits(24)


class SMPHeader(Record):
    m_key = Bits(64)
    dr_slid = Bits(16)
    dr_dlid = Bits(16)
    _1 = Reserved(224)


SMP_CLASSES = frozenset({MgmtClass.SMP, MgmtClass.DIRECTED_SMP})
_WIDE_RMPP_CLASSES = (MgmtClass.DEVICE_MANAGEMENT, MgmtClass.DEVICE_ADMINISTRATION, MgmtClass.BIS)
RMPP_CLASSES = frozenset({MgmtClass.SA, *_WIDE_RMPP_CLASSES, *VENDOR_CLASSES_WITH_OUI})
_CLASS_HEADER_SIZES: dict[int, int] = {
    MgmtClass.SA: SAHeader.size,
    **dict.fromkeys((*SMP_CLASSES, MgmtClass.PERFORMANCE, *_WIDE_RMPP_CLASSES), SMPHeader.size),
    **dict.fromkeys(VENDOR_CLASSES_WITH_OUI, VendorHeader.size),
}


def name_of(kind: type[enum.IntEnum], code: int) -> str:
    try:
        return kind(code).name
    except ValueError:
        return f"{code:#x}"


class MadAddress(NamedTuple):
    """Where a MAD goes. Without a `qp_num`, that is QP0 for an SMP and QP1 for the rest."""

    av: AddressVector
    qp_num: int | None = None
    qkey: int = GSI_QKEY
    pkey_index: int = 0


@dataclasses.dataclass(slots=True)
class Mad:
    """A management datagram. Make one with `Mad(mgmt_class, method, attribute, data)` or `Mad.of`.

    Attributes:
        data: What follows `class_header`. It may outgrow one datagram in the classes that have RMPP, such as the SA's
            and the vendor classes 0x30 to 0x4f.
        class_version: By default 2 for the SA and the CM, and otherwise 1.
        sender: Where it came from, if it was received.
    """

    mgmt_class: int
    method: int
    attribute: int
    data: bytes = b""
    modifier: int = 0
    class_header: bytes = b""
    status: int = 0
    class_specific: int = 0
    tid: int = 0
    class_version: int | None = None
    base_version: int = 1
    sender: MadAddress | None = None

    @classmethod
    def of(cls, method: int, record: Record | type[Record], modifier: int = 0) -> Self:
        """Make a MAD of a record's class and attribute. For the SA, its given fields are the component mask."""
        record = record if isinstance(record, Record) else record()
        header = b""
        if record.mgmt_class == MgmtClass.SA:
            header = bytes(SAHeader(attribute_offset=-(-record.size // 8), component_mask=record.given))
        return cls(record.mgmt_class, method, record.attribute, bytes(record), modifier, header)

    def along(self, path: Sequence[int]) -> "Mad":
        """Return this SMP with a directed route, out through each port of `path` in turn.

        An empty path leads to the local port.

        Raises:
            Refusal: The path has more than 63 hops.
        """
        if len(path) >= _SMP_DATA:
            raise Refusal("direct an SMP", f"the path has {len(path)} hops, and the most is {_SMP_DATA - 1}")
        header = SMPHeader.unpack(self.class_header).replace(dr_slid=PERMISSIVE_LID, dr_dlid=PERMISSIVE_LID)
        return dataclasses.replace(
            self,
            mgmt_class=MgmtClass.DIRECTED_SMP,
            class_specific=len(path),
            class_header=bytes(header),
            data=self.data[:_SMP_DATA].ljust(_SMP_DATA, b"\0") + bytes([0, *path]),
        )

    @classmethod
    def unpack(cls, raw: bytes) -> Self:
        """Read a MAD from its bytes.

        Raises:
            Refusal: They are fewer than the 24 of the common header.
        """
        if len(raw) < _COMMON.size:
            raise Refusal("read a MAD", f"it has {len(raw)} bytes, and the common header alone has {_COMMON.size}")
        base, mgmt_class, version, method, status, specific, tid, attribute, modifier = _COMMON.unpack_from(raw)
        start = _COMMON.size + _CLASS_HEADER_SIZES.get(mgmt_class, 0)
        header, data = raw[_COMMON.size : start], raw[start:]
        return cls(mgmt_class, method, attribute, data, modifier, header, status, specific, tid, version, base)

    def __bytes__(self) -> bytes:
        """The headers and the data, without the zeros that fill the datagram."""
        usual = 2 if self.mgmt_class in (MgmtClass.SA, MgmtClass.CM) else 1
        version = usual if self.class_version is None else self.class_version
        head = (self.base_version, self.mgmt_class, version, self.method, self.status, self.class_specific)
        size = _CLASS_HEADER_SIZES.get(self.mgmt_class, 0)
        if len(self.class_header) > size:
            raise Refusal("make a MAD", f"class_header has {len(self.class_header)} bytes, and its class has {size}")
        try:
            common = _COMMON.pack(*head, self.tid, self.attribute, self.modifier)
        except struct.error as error:
            raise Refusal("make a MAD", f"a field of its header is out of range ({error})") from None
        return common + self.class_header.ljust(size, b"\0") + self.data

    def __str__(self) -> str:
        layout = self.layout
        attribute = layout.__name__ if layout else f"attribute {self.attribute:#x}"
        if self.mgmt_class == MgmtClass.CM:
            return f"CM {attribute}"
        mgmt_class = name_of(MgmtClass, self.mgmt_class).replace("0x", "class 0x")
        return f"{mgmt_class} {name_of(Method, self.method).title().replace('_', '')}({attribute})"

    @property
    def capacity(self) -> int:
        """How many bytes of data one datagram of its class holds."""
        return MAD_SIZE - _COMMON.size - _CLASS_HEADER_SIZES.get(self.mgmt_class, 0)

    @property
    def is_response(self) -> bool:
        """Whether its method is a response or TrapRepress."""
        return bool(self.method & RESPONSE) or self.method == Method.TRAP_REPRESS

    @property
    def error(self) -> int:
        """The status, without a directed-route SMP's direction bit."""
        return self.status & ~_INBOUND if self.mgmt_class == MgmtClass.DIRECTED_SMP else self.status

    @property
    def uses_rmpp(self) -> bool:
        """Whether it has an RMPP header that is marked active."""
        return self.mgmt_class in RMPP_CLASSES and bool(RMPPHeader.unpack(self.class_header).active)

    @property
    def oui(self) -> int:
        """The vendor's OUI in the classes 0x30 to 0x4f, and otherwise 0."""
        return VendorHeader.unpack(self.class_header).oui if self.mgmt_class in VENDOR_CLASSES_WITH_OUI else 0

    @property
    def layout(self) -> type[Record] | None:
        """The `Record` subclass that is declared for its class and attribute, or None."""
        return Record.known.get((MgmtClass.SMP if self.mgmt_class in SMP_CLASSES else self.mgmt_class, self.attribute))

    @property
    def record(self) -> Any:
        """The data with its fields by name, as `layout` has them.

        Raises:
            Refusal: No `Record` is declared for its class and attribute.
        """
        if self.layout is None:
            raise Refusal(f"read {self}", "no Record is declared for it", "declare one, or use data")
        return self.read(self.layout)

    def read(self, layout: type[R]) -> R:
        """Return the data as a record of the given type."""
        given = SAHeader.unpack(self.class_header).component_mask if self.mgmt_class == MgmtClass.SA else 0
        return layout.unpack(self.data, given)

    def read_table(self, layout: type[R]) -> list[R]:
        """Return the records in a response of the SA."""
        if self.method != Method.GET_TABLE_RESP:
            return [layout.unpack(self.data)]
        step = 8 * SAHeader.unpack(self.class_header).attribute_offset
        starts = range(0, len(self.data) - step + 1, step) if step else ()
        return [layout.unpack(self.data[start : start + step]) for start in starts]

    def response(self, data: Record | bytes = b"", status: int = Status.OK) -> "Mad":
        """Make the response to this request, with the same transaction id. It is not sent."""
        methods: dict[int, int] = {Method.SET: Method.GET_RESP, Method.TRAP: Method.TRAP_REPRESS}
        header, content = self.class_header, bytes(data)
        if self.mgmt_class in RMPP_CLASSES:
            header = bytes(RMPPHeader.size) + header[RMPPHeader.size :]
        if self.mgmt_class == MgmtClass.DIRECTED_SMP:
            status |= _INBOUND
            content = content[:_SMP_DATA].ljust(_SMP_DATA, b"\0") + self.data[_SMP_DATA:]
        method = methods.get(self.method, self.method | RESPONSE)
        return dataclasses.replace(self, method=method, data=content, class_header=header, status=status, sender=None)
