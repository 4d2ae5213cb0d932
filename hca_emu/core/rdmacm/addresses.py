"""How rdma_cm puts IP addresses and ports into service ids, private data and multicast GIDs."""

import enum
import ipaddress
from typing import NamedTuple, Self

from ...errors import Refusal, check_range
from ..mad.record import Bits, Octets, Record, Reserved
from ..sa.records import FULL_MEMBER

IP = ipaddress.IPv4Address | ipaddress.IPv6Address
UDP_QKEY = 0x01234567
EPHEMERAL_PORTS = range(32768, 61000)
LOCALHOST = ipaddress.IPv4Address("127.0.0.1")


class PortSpace(enum.IntEnum):
    """A space of port numbers, like `rdma_port_space`. By default TCP has RC QPs, and UDP and IPOIB have UD QPs."""

    IPOIB = 0x0002
    TCP = 0x0106
    UDP = 0x0111
    IB = 0x013F


class Address(NamedTuple):
    """A socket address. With a `pkey` it is an AF_IB one, whose `ip` is a GID."""

    ip: IP
    port: int = 0
    pkey: int | None = None

    @classmethod
    def of(cls, where: "Address | IP | str | bytes", port: int = 0) -> Self:
        """Make one from an IP address, from its text, or from the 16 bytes of a GID.

        Raises:
            Refusal: `where` is none of those, or `port` is out of range.
        """
        if isinstance(where, Address):
            return cls(where.ip, check_range("use an address", "port", port or where.port, 0, 0xFFFF), where.pkey)
        if not isinstance(where, IP | str | bytes):
            raise TypeError(f"expected an IP address, such as host.address, or a GID, not {type(where).__name__}")
        try:
            ip = ipaddress.IPv6Address(where) if isinstance(where, bytes) else ipaddress.ip_address(where)
        except ValueError:
            raise Refusal("use an address", f"{where!r} is no IP address or GID", "use host.address") from None
        return cls.of(cls(ip, port, 0xFFFF if isinstance(where, bytes) else None))

    def __str__(self) -> str:
        return f"{self.ip}:{self.port}" if self.ip.version == 4 else f"[{self.ip}]:{self.port}"

    @property
    def is_gid(self) -> bool:
        """Whether it is an AF_IB address."""
        return self.pkey is not None

    @property
    def plain_ip(self) -> IP:
        """`ip`, with an IPv4-mapped address turned into IPv4."""
        return self.ip if isinstance(self.ip, ipaddress.IPv4Address) else self.ip.ipv4_mapped or self.ip

    @property
    def is_any(self) -> bool:
        """Whether it is a wildcard or the loopback address, which name a host and not one of its ports."""
        return int(self.plain_ip) in (0, 1) or self.plain_ip == LOCALHOST

    def wildcard(self) -> Self:
        """Return the wildcard address of the same family, with port 0."""
        return self._replace(ip=type(self.ip)(0), port=0)

    def mgid(self, space: PortSpace, pkey: int) -> bytes:
        """Return the MGID of this multicast address. A wildcard gives zeros, which let the SA choose."""
        packed = self.ip.packed
        if self.is_any:
            return bytes(16)
        if self.is_gid or (self.ip.version == 6 and int.from_bytes(packed[:4]) & 0xFFF0FFFF == 0xFF10A01B):
            return packed
        family, group = (0x40, (int(self.ip) & 0x0FFFFFFF).to_bytes(10)) if self.ip.version == 4 else (0x60, packed[6:])
        signature = 0x01 if space is PortSpace.UDP else 0x1B
        return bytes([0xFF, 0x12, family, signature]) + (pkey | FULL_MEMBER).to_bytes(2) + group


def service_id(space: PortSpace, port: int) -> int:
    return space << 16 | port


class IPHeader(Record):
    """The first 36 bytes of a request's private data."""

    cm_version = Bits(8)
    ip_version = Bits(4)
    _1 = Reserved(4)
    source_port = Bits(16)
    source = Octets(16)
    destination = Octets(16)

    @classmethod
    def between(cls, source: Address, destination: Address) -> Self:
        ends = {"source": int(source.ip).to_bytes(16), "destination": int(destination.ip).to_bytes(16)}
        return cls(ip_version=destination.ip.version, source_port=source.port, **ends)

    def ends(self, port: int) -> tuple[Address, Address] | None:
        """The source and the destination, if this is a header at all."""
        if self.cm_version or self.ip_version not in (4, 6):
            return None
        start = 12 if self.ip_version == 4 else 0
        source, destination = (ipaddress.ip_address(end[start:]) for end in (self.source, self.destination))
        return Address(source, self.source_port), Address(destination, port)
