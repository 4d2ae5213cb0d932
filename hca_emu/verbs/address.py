"""Where a request's bytes are, and where they go."""

import errno
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from .._engine import GRH_SIZE
from .._engine.buffers import av_struct
from .._engine.enums import GIDType, WCFlags
from ..device import Port
from ..device.gids import IPV4_PREFIX, is_group, is_ipv4
from ..errors import Refusal, check_range
from ..errors.causes import gid_text
from ..host import Buffer
from .completion import WorkCompletion
from .neighbours import resolve
from .resource import Resource

if TYPE_CHECKING:
    from .pd import ProtectionDomain

_GRH_VERSION, _UDP = 6, 17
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
    """A scatter/gather element: a piece of registered local memory. Slicing a region, as in `mr[8:16]`, gives one."""

    addr: int
    length: int
    lkey: int


class RemoteAddress(NamedTuple):
    """The address and rkey that a peer needs for a WRITE, a READ or an atomic. `mr.remote()` gives one."""

    addr: int
    rkey: int


def check_gid(what: str, name: str, gid: bytes) -> bytes:
    if not isinstance(gid, bytes) or len(gid) != 16:
        raise Refusal(what, f"{name} is {gid!r}", "give a GID as 16 bytes")
    return gid


class AddressVector(NamedTuple):
    """A path to a port, as in `struct ibv_ah_attr`.

    With a `dgid` of 16 bytes, packets carry a GRH whose source is the GID in slot `sgid_index` of the local port
    `port_num`. RoCE needs a `dgid`, and ignores `dlid`.
    """

    dlid: int = 0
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
        """The initialiser of a struct hca_av.

        :meta private:
        """
        fields: dict[str, Any] = self._asdict()
        for name, limit in _FIELD_LIMITS.items():
            if type(fields[name]) is not int or not 0 <= fields[name] <= limit:
                fields[name] = check_range(what, name, fields[name], 0, limit)
        fields["is_global"] = self.dgid is not None
        fields["dgid"] = b"" if self.dgid is None else check_gid(what, "dgid", self.dgid)
        return fields

    @classmethod
    def from_struct(cls, av: Any) -> Self:
        """:meta private:"""
        return cls(dgid=bytes(av.dgid) if av.is_global else None, **{name: getattr(av, name) for name in _FIELD_LIMITS})

    @property
    def destination(self) -> str:
        """The destination in words: its LID, or else its GID."""
        return f"LID {self.dlid}" if self.dlid or self.dgid is None else gid_text(self.dgid)

    @classmethod
    def between(cls, port: Port, peer: Port) -> Self:
        """Return the path from `port` to `peer` that `Fabric.connect` would use, on either link layer.

        On RoCE it is version 2, over IPv4 if both ports have such an address.
        """
        if port.netdev is None:
            return cls(peer.lid, port.number)
        own, theirs = ([entry for entry in end.gids if entry.type is GIDType.ROCE_V2] for end in (port, peer))
        ipv4 = [[entry for entry in entries if is_ipv4(entry.gid)] for entries in (own, theirs)]
        own, theirs = ipv4 if all(ipv4) else (own, theirs)
        return cls(port_num=port.number, dgid=theirs[0].gid, sgid_index=own[0].slot)

    @classmethod
    def back_to(cls, wc: WorkCompletion, grh: Buffer, port: Port) -> Self:
        """The way back to the sender of a datagram.

        :meta private:
        """
        if not wc.flag_bits & WCFlags.GRH:
            return cls(wc.slid, port.number, wc.sl, src_path_bits=wc.dlid_path_bits)
        header = b"" if grh is None else bytes(memoryview(grh)[:GRH_SIZE])
        if len(header) < GRH_SIZE:
            raise Refusal("answer a datagram", "it came with a GRH", "pass its receive buffer as grh")
        path = cls.reversing(header, port, any_dgid=port.netdev is None)
        sl = 0 if port.netdev else wc.sl
        return path._replace(dlid=wc.slid, sl=sl, src_path_bits=wc.dlid_path_bits, hop_limit=0xFF)

    @classmethod
    def reversing(cls, header: bytes, port: Port, *, any_dgid: bool = False) -> Self:
        """The global part of the way back, from the 40 bytes in front of a datagram.

        :meta private:
        """
        if port.netdev is not None and header[0] >> 4 != _GRH_VERSION:
            kind, traffic_class, flow_label, hop_limit = GIDType.ROCE_V2, header[21], 0, header[28]
            sgid, dgid = IPV4_PREFIX + header[32:36], IPV4_PREFIX + header[36:40]
        else:
            version = GIDType.ROCE_V2 if header[6] == _UDP else GIDType.ROCE_V1
            kind, first_word = GIDType.IB if port.netdev is None else version, int.from_bytes(header[:4])
            traffic_class, flow_label, hop_limit = first_word >> 20 & 0xFF, first_word & 0xFFFFF, header[7]
            sgid, dgid = header[8:24], header[24:40]
        own = None if any_dgid else port.find_gid(dgid, kind)
        if own is None and not any_dgid:
            why = f"it was sent to {gid_text(dgid)}, which is not in the GID table of {port}"
            raise Refusal("answer a datagram", why, errno=errno.EINVAL if is_group(dgid) else errno.ENOENT)
        return cls(0, port.number, 0, sgid, own.slot if own else 0, hop_limit, traffic_class, flow_label)


def as_vector(av: AddressVector | int) -> AddressVector:
    return av if isinstance(av, AddressVector) else AddressVector(av)


class AddressHandle(Resource):
    """A resolved path for datagrams, made by `ProtectionDomain.create_ah`. `av` is its `AddressVector`."""

    closing_verb = "destroy_ah"

    def __init__(self, pd: "ProtectionDomain", av: AddressVector) -> None:
        super().__init__(pd.context)
        what, device = "create an address handle", self.device
        pd.require_open(what)
        self.pd = pd
        self.av = av
        self.struct = av_struct(av.to_fields(what))
        check_range(what, "port_num", av.port_num, 1, len(device.ports), "port count")
        port = device.ports[av.port_num]
        if port.netdev is not None:
            resolve(what, port.netdev, self.struct, for_mads=self.context.from_boot)
            self.gid_slot = port, av.sgid_index
        elif av.dgid is not None and av.sgid_index:
            slots = device.profile.gid_tbl_len
            why = (
                f"sgid_index is {av.sgid_index}, and of this InfiniBand port's {slots} GID slots only slot 0 is filled"
            )
            raise Refusal(what, why, "use sgid_index 0", errno=errno.ENODATA if av.sgid_index < slots else errno.EINVAL)
        self._begin(what).take(device.pools.ah)
        self._publish(pd if device.profile.ah_holds_pd else None)
        self.registry.auditor.paths.new_path(self, av)
        if av.dlid == port.raw_info.settings.sm_lid and not (self.context.from_boot or port.netdev):
            self.registry.on_address(av)  # any UD QP may query the SA

    def __str__(self) -> str:
        return f"AH to {self.av.destination}"

    def remote(self, qp_num: int, qkey: int) -> "Destination":
        """Return the destination to pass as `to` in `QueuePair.post_send`. For a group, `qp_num` is `MULTICAST_QPN`."""
        return Destination(self, qp_num, qkey)


class Destination(NamedTuple):
    """Where a datagram goes. `ah.remote()` gives one. Only QP1 uses `pkey_index`; other QPs use their own."""

    ah: AddressHandle
    qp_num: int
    qkey: int
    pkey_index: int = 0
