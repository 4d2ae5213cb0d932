"""The wire formats: IPoIB's header and addresses, ARP, IPv4, ICMP echo and UDP."""

import enum
from collections.abc import Iterator
from ipaddress import IPv4Address
from typing import NamedTuple, Self

from ... import MULTICAST_QPN
from ...core.mad import Bits, Octets, Record, Reserved
from ..kernel import checksum

MAX_PACKET = 0xFFFF
_CONNECTED_FLAG = 0x80
_TIME_TO_LIVE = 64


class EtherType(enum.IntEnum):
    IPV4 = 0x0800
    ARP = 0x0806


class Protocol(enum.IntEnum):
    ICMP = 1
    UDP = 17


class Encapsulation(Record):
    ether_type = Bits(16)
    _1 = Reserved(16)


class LinkAddress(NamedTuple):
    """The 20-byte hardware address. It has no LID: that takes a path query."""

    qp_num: int
    gid: bytes
    connected: bool = False

    @classmethod
    def unpack(cls, data: bytes) -> Self:
        """Read one from its 20 bytes."""
        return cls(int.from_bytes(data[1:4]), data[4:20], bool(data[0] & _CONNECTED_FLAG))

    @property
    def is_group(self) -> bool:
        """Whether it is a multicast group's."""
        return self.qp_num == MULTICAST_QPN

    def __bytes__(self) -> bytes:
        return bytes([_CONNECTED_FLAG if self.connected else 0]) + self.qp_num.to_bytes(3) + self.gid

    def __str__(self) -> str:
        return bytes(self).hex(":")


class Arp(Record):
    hardware_type = Bits(16)
    protocol_type = Bits(16)
    hardware_length = Bits(8)
    protocol_length = Bits(8)
    operation = Bits(16)
    sender_link = Octets(20)
    sender_ip = Bits(32)
    target_link = Octets(20)
    target_ip = Bits(32)


ARP_REQUEST, ARP_REPLY = 1, 2
INFINIBAND_ARP = Arp(hardware_type=32, protocol_type=EtherType.IPV4, hardware_length=20, protocol_length=4)


def parse_arp(packet: bytes) -> Arp | None:
    return Arp.unpack(packet) if len(packet) >= Arp.size and packet[:6] == bytes(INFINIBAND_ARP)[:6] else None


class IPv4(Record):
    version = Bits(4)
    header_words = Bits(4)
    type_of_service = Bits(8)
    total_length = Bits(16)
    identification = Bits(16)
    _1 = Reserved(1)
    dont_fragment = Bits(1)
    more_fragments = Bits(1)
    fragment_offset = Bits(13)  # in units of 8 bytes
    time_to_live = Bits(8)
    protocol = Bits(8)
    checksum = Bits(16)
    source = Bits(32)
    destination = Bits(32)


class Datagram(NamedTuple):
    source: IPv4Address
    destination: IPv4Address
    protocol: int
    identification: int
    payload: bytes

    def fragments(self, mtu: int) -> Iterator[bytes]:
        room, payload = mtu - IPv4.size, self.payload
        step = room if len(payload) <= room else room // 8 * 8
        for start in range(0, len(payload), step):
            part = payload[start : start + step]
            header = IPv4(
                version=4,
                header_words=IPv4.size // 4,
                total_length=IPv4.size + len(part),
                identification=self.identification,
                more_fragments=start + step < len(payload),
                fragment_offset=start // 8,
                time_to_live=_TIME_TO_LIVE,
                protocol=self.protocol,
                source=int(self.source),
                destination=int(self.destination),
            )
            yield bytes(header.replace(checksum=checksum(bytes(header)))) + part


def parse_ipv4(packet: bytes) -> tuple[IPv4, bytes] | None:
    header = IPv4.unpack(packet)
    start, end = 4 * header.header_words, header.total_length
    if header.version != 4 or not IPv4.size <= start <= end <= len(packet) or checksum(packet[:start]):
        return None
    return header, packet[start:end]


class Echo(Record):
    type = Bits(8)
    code = Bits(8)
    checksum = Bits(16)
    identifier = Bits(16)
    sequence = Bits(16)

    def seal(self, data: bytes) -> bytes:
        return bytes(self.replace(checksum=checksum(bytes(self.replace(checksum=0)) + data))) + data


ECHO_REPLY, ECHO_REQUEST = 0, 8


def parse_echo(message: bytes) -> tuple[Echo, bytes] | None:
    return None if len(message) < Echo.size or checksum(message) else (Echo.unpack(message), message[Echo.size :])


class UDP(Record):
    source_port = Bits(16)
    destination_port = Bits(16)
    length = Bits(16)
    checksum = Bits(16)

    def seal(self, source: IPv4Address, destination: IPv4Address, data: bytes) -> bytes:
        header = self.replace(length=self.size + len(data))
        # A checksum of 0 would mean that there is none.
        return bytes(header.replace(checksum=_udp_checksum(source, destination, bytes(header) + data) or 0xFFFF)) + data


def _udp_checksum(source: IPv4Address, destination: IPv4Address, message: bytes) -> int:
    return checksum(source.packed + destination.packed + Protocol.UDP.to_bytes(2) + len(message).to_bytes(2) + message)


def parse_udp(datagram: Datagram) -> tuple[UDP, bytes] | None:
    header = UDP.unpack(datagram.payload)
    message = datagram.payload[: header.length]
    if not UDP.size <= header.length == len(message):
        return None
    if header.checksum and _udp_checksum(datagram.source, datagram.destination, message):
        return None
    return header, message[UDP.size :]
