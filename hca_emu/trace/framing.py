"""A packet's bytes. The transport's part is the same on any link; a link layer puts its own headers around it."""

import struct
import zlib
from typing import Any

from .._engine import FIRST_MULTICAST_LID, PERMISSIVE_LID
from .._engine.buffers import grh_of, vcrc
from .._engine.enums import NetworkKind, PacketKind, QPType, WCStatus
from ..errors.causes import mac_of

_BTH = struct.Struct(">BBHII")
_TWO_WORDS = struct.Struct(">II")
_RETH = struct.Struct(">QII")
_ATOMIC_ETH = struct.Struct(">QIQQ")
_LRH = struct.Struct(">BBHHH")
_UDP = struct.Struct(">HHHH")

_RC, _UC, _UD, _XRC = 0x00, 0x20, 0x60, 0xA0
_SERVICES: dict[int, int] = {QPType.RC: _RC, QPType.UC: _UC, QPType.XRC_SEND: _XRC, QPType.XRC_RECV: _XRC}
# By kind: the opcodes of a middle, first, last and only packet. Immediate data adds 1 to the last two.
_MESSAGE_OPCODES = {
    PacketKind.SEND: (0x01, 0x00, 0x02, 0x04),
    PacketKind.WRITE: (0x07, 0x06, 0x08, 0x0A),
    PacketKind.READ_RESPONSE: (0x0E, 0x0D, 0x0F, 0x10),
}
_INVALIDATING_OPCODES = (0x16, 0x17)  # last, only
_ACKNOWLEDGE = 0x11
_OPCODES = {
    PacketKind.READ: 0x0C,
    PacketKind.ATOMIC_ACK: 0x12,
    PacketKind.COMPARE_SWAP: 0x13,
    PacketKind.FETCH_ADD: 0x14,
    PacketKind.ATOMIC_WRITE: 0x1D,
}
_ACK_WITHOUT_CREDITS, _RNR_NAK, _NAK = 0x1F, 0x20, 0x60
_NAK_CODES: dict[int, int] = {WCStatus.REM_INV_REQ_ERR: 1, WCStatus.REM_ACCESS_ERR: 2, WCStatus.REM_OP_ERR: 3}
_SOLICITED, _MIGRATED, _ACK_REQUEST = 0x80, 0x40, 1 << 31
_MANAGEMENT_VL = 15
_NEXT_IS_BTH, _NEXT_IS_GRH = 2, 3
_ICRC_BYTES, _IPV4_BYTES = 4, 20
_ROCE_PORT = 4791
_ETHER_TYPES = {NetworkKind.ROCE_V1: 0x8915, NetworkKind.IPV4: 0x0800, NetworkKind.IPV6: 0x86DD}


def _opcode(packet: Any) -> int:
    kind, first = packet.kind, packet.first
    if kind not in _MESSAGE_OPCODES:
        return _OPCODES.get(kind, _ACKNOWLEDGE)
    if not packet.last:
        return _MESSAGE_OPCODES[kind][bool(first)]
    if packet.invalidate:
        return _INVALIDATING_OPCODES[bool(first)]
    return _MESSAGE_OPCODES[kind][2 + bool(first)] + bool(packet.immediate)


def _answer_headers(packet: Any) -> bytes:
    kind, syndrome = packet.kind, _ACK_WITHOUT_CREDITS
    if kind == PacketKind.READ_RESPONSE and not (packet.first or packet.last):
        return b""
    if kind == PacketKind.RNR_NAK:
        syndrome = _RNR_NAK | packet.syndrome
    elif kind > PacketKind.RNR_NAK:
        syndrome = _NAK | _NAK_CODES.get(packet.syndrome, 0)
    aeth: bytes = (syndrome << 24 | packet.msn & 0xFFFFFF).to_bytes(4)
    return aeth + (packet.compare_add.to_bytes(8) if kind == PacketKind.ATOMIC_ACK else b"")


def _request_headers(packet: Any, service: int) -> bytes:
    kind, headers = packet.kind, b""
    if service == _UD:
        headers = _TWO_WORDS.pack(packet.qkey, packet.src_qp)
    elif service == _XRC:
        headers = packet.qkey.to_bytes(4)
    if kind == PacketKind.COMPARE_SWAP:
        headers += _ATOMIC_ETH.pack(packet.remote_addr, packet.rkey, packet.swap, packet.compare_add)
    elif kind == PacketKind.FETCH_ADD:
        headers += _ATOMIC_ETH.pack(packet.remote_addr, packet.rkey, packet.compare_add, 0)
    elif kind != PacketKind.SEND and packet.first:
        headers += _RETH.pack(packet.remote_addr, packet.rkey, packet.remote_length)
    if kind == PacketKind.ATOMIC_WRITE:
        headers += struct.pack("=Q", packet.compare_add)
    if packet.last and (packet.immediate or packet.invalidate):
        headers += packet.imm_data.to_bytes(4)
    return headers


def transport_bytes(packet: Any, payload: bytes) -> bytes:
    """From the BTH to the end of the padded payload."""
    service, pad = _SERVICES.get(packet.transport, _UD), -len(payload) % 4
    is_answer = packet.kind >= PacketKind.READ_RESPONSE
    flags = (_SOLICITED if packet.solicited and packet.last else 0) | (_MIGRATED if packet.migrated else 0) | pad << 4
    wants_ack = service in (_RC, _XRC) and packet.last and not is_answer
    psn_word = packet.psn | (_ACK_REQUEST if wants_ack else 0)
    bth = _BTH.pack(service | _opcode(packet), flags, packet.pkey, packet.dest_qp, psn_word)
    return bth + (_answer_headers(packet) if is_answer else _request_headers(packet, service)) + payload + bytes(pad)


def icrc(invariant_headers: bytes, transport: bytes) -> bytes:
    """`invariant_headers` is what comes before the BTH, with ones in each field that may change on the way."""
    return zlib.crc32(invariant_headers + transport[:4] + b"\xff" + transport[5:]).to_bytes(_ICRC_BYTES, "little")


def _network_header(packet: Any, transport: bytes) -> bytes:
    header = grh_of(packet, len(transport) + _ICRC_BYTES)
    return header[-_IPV4_BYTES:] if packet.av.network == NetworkKind.IPV4 else header


def _invariant(header: bytes) -> bytes:
    """A router replaces the link's header, and may change the class, the flow label and the hop limit."""
    if len(header) == _IPV4_BYTES:
        masked = header[:1] + b"\xff" + header[2:8] + b"\xff" + header[9:10] + b"\xff\xff" + header[12:]
    else:
        masked = b"\x6f\xff\xff\xff" + header[4:7] + b"\xff" + header[8:]
    return b"\xff" * _LRH.size + masked


def infiniband_frame(packet: Any, payload: bytes) -> bytes:
    av, transport = packet.av, transport_bytes(packet, payload)
    grh = _network_header(packet, transport) if av.is_global else b""
    words = (_LRH.size + len(grh) + len(transport) + _ICRC_BYTES) // 4
    vl = _MANAGEMENT_VL if packet.transport == QPType.SMI else 0
    level = (av.sl & 0xF) << 4 | (_NEXT_IS_GRH if grh else _NEXT_IS_BTH)
    # A directed route begins at the permissive LID, whatever the port's own is.
    slid = av.dlid if av.dlid == PERMISSIVE_LID else packet.slid
    lrh = _LRH.pack(vl << 4, level, av.dlid, words, slid)
    invariant = _invariant(grh) if grh else b"\xf0" + lrh[1:]  # a switch may change the VL
    frame = lrh + grh + transport + icrc(invariant, transport)
    return frame + vcrc(frame)


def _udp_header(packet: Any, transport: bytes) -> bytes:
    """The source port spreads flows over paths. The checksum is left at 0, since the ICRC covers the packet."""
    label = packet.av.flow_label & 0xFFFFF
    if not label:
        product = packet.src_qp * packet.dest_qp
        product ^= product >> 20
        label = (product ^ product >> 40) & 0xFFFFF
    port = 0xC000 | (label ^ label >> 14) & 0x3FFF
    return _UDP.pack(port, _ROCE_PORT, _UDP.size + len(transport) + _ICRC_BYTES, 0)


def _destination_mac(av: Any) -> bytes:
    if av.dlid != FIRST_MULTICAST_LID:
        return mac_of(av.dlid)
    group = bytes(av.dgid)
    return b"\x33\x33" + group[12:] if group[0] else b"\x01\x00\x5e" + bytes([group[13] & 0x7F]) + group[14:]


def ethernet_frame(packet: Any, payload: bytes) -> bytes:
    """Without its FCS, as a capture on a host has it."""
    av, transport = packet.av, transport_bytes(packet, payload)
    header = _network_header(packet, transport)
    udp = b"" if av.network == NetworkKind.ROCE_V1 else _udp_header(packet, transport)
    invariant = _invariant(header) + (udp and udp[:-2] + b"\xff\xff")
    link = _destination_mac(av) + mac_of(packet.slid) + _ETHER_TYPES[av.network].to_bytes(2)
    return link + header + udp + transport + icrc(invariant, transport)
