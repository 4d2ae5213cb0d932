"""Where a request's bytes are, and where they go."""

import errno
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from .._engine import ffi, lib
from .._engine.enums import WCFlags
from ..errors import Refusal, check_range
from ..host import Buffer
from .completion import WorkCompletion
from .resource import Resource

if TYPE_CHECKING:
    from .pd import ProtectionDomain

GRH_SIZE: int = lib.HCA_GRH_SIZE
MULTICAST_QPN: int = lib.HCA_MULTICAST_QPN

_FIELD_LIMITS = {
    "dlid": 0xFFFF,
    "port_num": 0xFF,
    "sl": 15,
    "sgid_index": 0xFF,
    "hop_limit": 0xFF,
    "traffic_class": 0xFF,
    "flow_label": 0xFFFF_FFFF,
    "src_path_bits": 0xFF,
    "static_rate": 0xFF,
}


class SGE(NamedTuple):
    """A piece of local memory. Slicing a region gives one."""

    addr: int
    length: int
    lkey: int


class RemoteAddress(NamedTuple):
    """What a peer needs for a WRITE, READ or atomic."""

    addr: int
    rkey: int


def check_gid(what: str, name: str, gid: bytes) -> bytes:
    if not isinstance(gid, bytes) or len(gid) != 16:
        raise Refusal(what, f"{name} is {gid!r}", "give a GID as 16 bytes")
    return gid


class AddressVector(NamedTuple):
    """A path to a port. With a `dgid`, packets carry a GRH."""

    dlid: int
    port_num: int = 1
    sl: int = 0
    dgid: bytes | None = None
    sgid_index: int = 0
    hop_limit: int = 1
    traffic_class: int = 0
    flow_label: int = 0
    src_path_bits: int = 0
    static_rate: int = 0

    def to_fields(self, what: str) -> dict[str, Any]:
        """The initialiser of a struct hca_av."""
        fields: dict[str, Any] = self._asdict()
        for name, limit in _FIELD_LIMITS.items():
            if type(fields[name]) is not int or not 0 <= fields[name] <= limit:
                fields[name] = check_range(what, name, fields[name], 0, limit)
        fields["is_global"] = self.dgid is not None
        fields["dgid"] = b"" if self.dgid is None else check_gid(what, "dgid", self.dgid)
        return fields

    @classmethod
    def from_struct(cls, av: Any) -> Self:
        return cls(dgid=bytes(av.dgid) if av.is_global else None, **{name: getattr(av, name) for name in _FIELD_LIMITS})

    @classmethod
    def back_to(cls, wc: WorkCompletion, grh: Buffer, port_num: int) -> Self:
        """The way back to the sender of a datagram."""
        path = cls(wc.slid, port_num, wc.sl, src_path_bits=wc.dlid_path_bits)
        if not wc.flag_bits & WCFlags.GRH:
            return path
        header = b"" if grh is None else bytes(memoryview(grh)[:GRH_SIZE])
        if len(header) < GRH_SIZE:
            raise Refusal("answer a datagram", "it came with a GRH", "pass its receive buffer as grh")
        first_word = int.from_bytes(header[:4])
        return path._replace(
            dgid=header[8:24], hop_limit=0xFF, traffic_class=first_word >> 20 & 0xFF, flow_label=first_word & 0xFFFFF
        )


def as_vector(av: AddressVector | int) -> AddressVector:
    return av if isinstance(av, AddressVector) else AddressVector(av)


class AddressHandle(Resource):
    closing_verb = "destroy_ah"

    def __init__(self, pd: "ProtectionDomain", av: AddressVector) -> None:
        super().__init__(pd.context)
        what, device = "create an address handle", self.device
        pd.require_open(what)
        self.pd = pd
        self.av = av
        self.struct = ffi.new("struct hca_av *", av.to_fields(what))
        check_range(what, "port_num", av.port_num, 1, len(device.ports), "port count")
        if av.dgid is not None and av.sgid_index:
            slots = device.profile.gid_tbl_len
            why = (
                f"sgid_index is {av.sgid_index}, and of this InfiniBand port's {slots} GID slots only slot 0 is filled"
            )
            raise Refusal(what, why, "use sgid_index 0", errno=errno.ENODATA if av.sgid_index < slots else errno.EINVAL)
        self._begin(what).take(device.pools.ah)
        self._publish(pd if device.profile.ah_holds_pd else None)
        self.engine.auditor.paths.new_path(self, av)
        if av.dlid == device.ports[av.port_num].raw_info.settings.sm_lid and not self.context.from_boot:
            device.host.fabric.directory.rouse(av.dlid, is_sm=True)  # any UD QP may query the SA

    def __str__(self) -> str:
        return f"AH to LID {self.av.dlid}"

    def remote(self, qp_num: int, qkey: int) -> "Destination":
        return Destination(self, qp_num, qkey)


class Destination(NamedTuple):
    """Where a datagram goes. Only QP1 takes its P_Key from here."""

    ah: AddressHandle
    qp_num: int
    qkey: int
    pkey_index: int = 0
