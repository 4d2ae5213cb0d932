"""rdma/ib_user_mad.h, and the addresses in its headers."""

import struct
from typing import NamedTuple, Self

from ...core.mad import MadAddress
from ...verbs import AddressVector

REGISTER_AGENT, UNREGISTER_AGENT, ENABLE_PKEY, REGISTER_AGENT2 = 0xC01C1B01, 0x40041B02, 0x1B03, 0xC0281B04
USER_RMPP = 1  # the only flag of a registration
FLAGS_OFFSET = 12
U32 = struct.Struct("=I")

HEADER_BYTES, OLD_HEADER_BYTES = 64, 56  # the old one ends before the P_Key index
_HOST_ORDER = struct.Struct("=5I36xH6x")
_NETWORK_ORDER = struct.Struct(">I4xH6B16sI")
_ADDRESS_OFFSET = 20


class Registration(NamedTuple):
    method_mask: int
    qpn: int
    mgmt_class: int
    class_version: int
    oui: int
    rmpp_version: int
    flags: int = 0

    @classmethod
    def unpack(cls, data: bytes) -> Self:
        low, high, qpn, mgmt_class, version, oui, rmpp_version = struct.unpack_from("=4x2Q3B3sB", data)
        return cls(high << 64 | low, qpn, mgmt_class, version, int.from_bytes(oui), rmpp_version)

    @classmethod
    def unpack2(cls, data: bytes) -> Self:
        qpn, mgmt_class, version, flags, low, high, oui, rmpp_version = struct.unpack_from("=4xI2B2xI2QIB", data)
        return cls(high << 64 | low, qpn, mgmt_class, version, oui, rmpp_version, flags)


def argument_bytes(request: int) -> int:
    return request >> 16 & 0x3FFF


class UmadHeader(NamedTuple):
    agent_id: int
    peer: MadAddress
    status: int = 0
    timeout_ms: int = 0
    retries: int = 0

    @classmethod
    def unpack(cls, data: bytes, port_num: int) -> Self:
        """Its Q_Key is ignored, as in Linux: QP1 sends with its own."""
        data = data.ljust(HEADER_BYTES, b"\0")
        agent_id, status, timeout_ms, retries, _, pkey_index = _HOST_ORDER.unpack(data)
        qpn, lid, sl, path_bits, has_grh, *grh, gid, flow_label = _NETWORK_ORDER.unpack_from(data, _ADDRESS_OFFSET)
        av = AddressVector(lid, port_num, sl & 0xF, src_path_bits=path_bits)
        if has_grh:
            av = av._replace(dgid=gid, sgid_index=grh[0], hop_limit=grh[1], traffic_class=grh[2], flow_label=flow_label)
        return cls(agent_id, MadAddress(av, qpn & 0xFFFFFF, pkey_index=pkey_index), status, timeout_ms, retries)

    def before(self, mad: bytes, size: int) -> bytes:
        """The packet that is read: `size` bytes of header, and the MAD."""
        av, length = self.peer.av, size + len(mad)
        header = bytearray(
            _HOST_ORDER.pack(self.agent_id, self.status, self.timeout_ms, self.retries, length, self.peer.pkey_index)
        )
        grh = (1, av.sgid_index, av.hop_limit, av.traffic_class, av.dgid, av.flow_label)
        route = (av.dlid, av.sl, av.src_path_bits, *(grh if av.dgid else (0, 0, 0, 0, b"", 0)))
        _NETWORK_ORDER.pack_into(header, _ADDRESS_OFFSET, self.peer.qp_num, *route)
        return bytes(header[:size]) + mad
