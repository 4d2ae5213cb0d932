"""The entries of a port's GID table."""

import ipaddress
from typing import NamedTuple

from .._engine.enums import GIDType, NetworkKind
from ..errors.causes import gid_text

IP = ipaddress.IPv4Address | ipaddress.IPv6Address

IPV4_PREFIX = bytes(10) + b"\xff\xff"


def gid_of(address: IP) -> bytes:
    return address.packed if address.version == 6 else IPV4_PREFIX + address.packed


def is_ipv4(gid: bytes) -> bool:
    return gid.startswith(IPV4_PREFIX)


def is_link_local(gid: bytes) -> bool:
    return gid.startswith(b"\xfe\x80" + bytes(6))


def is_group(gid: bytes) -> bool:
    return gid[0] == 0xFF or (is_ipv4(gid) and gid[12] >> 4 == 0xE)


class GIDEntry(NamedTuple):
    """A filled slot of a port's GID table. `slot` is the `sgid_index` that names it."""

    slot: int  # the sgid_index that names it
    gid: bytes
    type: GIDType

    def __str__(self) -> str:
        return f"{self.slot} ({gid_text(self.gid)}, {self.type.label})"

    @property
    def network(self) -> NetworkKind:
        """The network header that its packets have.

        :meta private:
        """
        if self.type is not GIDType.ROCE_V2:
            return NetworkKind.INFINIBAND if self.type is GIDType.IB else NetworkKind.ROCE_V1
        return NetworkKind.IPV4 if is_ipv4(self.gid) else NetworkKind.IPV6
