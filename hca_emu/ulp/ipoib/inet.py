"""IPv4 on one interface: addressing, reassembly, echo, and handing datagrams to sockets."""

import errno
import itertools
from collections.abc import Callable
from ipaddress import IPv4Address, IPv4Interface
from typing import TYPE_CHECKING

from ... import Refusal
from . import packets
from .packets import ECHO_REPLY, ECHO_REQUEST, MAX_PACKET, Datagram, Echo, IPv4, Protocol

if TYPE_CHECKING:
    from .interface import Interface
    from .sockets import UDPSocket

_REASSEMBLY_SECONDS = 30
_EVERYONE = IPv4Address("255.255.255.255")


def ip_address(what: str, address: IPv4Address | str) -> IPv4Address:
    if isinstance(address, IPv4Address):
        return address
    if not isinstance(address, str):
        raise TypeError(f"cannot {what}: expected an IPv4 address, such as interface.ip, not {type(address).__name__}")
    try:
        return IPv4Address(address.strip())
    except ValueError:
        raise Refusal(what, f"{address!r} is not an IPv4 address", "write it as in 10.0.0.2") from None


def interface_address(address: IPv4Interface | str) -> IPv4Interface:
    what = "give an interface its address"
    if not isinstance(address, IPv4Interface | IPv4Address | str):
        raise TypeError(f"cannot {what}: expected text such as '10.0.0.1/24', not {type(address).__name__}")
    text = str(address).strip()
    try:
        parsed = IPv4Interface(text if "/" in text else f"{text}/24")
    except ValueError:
        raise Refusal(what, f"{address!r} is not an IPv4 address", "write it as in 10.0.0.1/24") from None
    if parsed.ip.is_multicast or parsed.ip.is_unspecified:
        raise Refusal(what, f"{parsed.ip} is not a host's address", "write it as in 10.0.0.1/24")
    return parsed


def check_size(what: str, size: int, header: int) -> None:
    if size > (most := MAX_PACKET - IPv4.size - header):
        raise Refusal(what, f"it has {size} bytes, and an IPv4 datagram has room for {most}", errno=errno.EMSGSIZE)


class _Pieces:
    def __init__(self, expires: float) -> None:
        self.expires = expires
        self.by_offset: dict[int, bytes] = {}
        self.missing = 0  # negative until the last fragment has told the length

    def add(self, header: IPv4, part: bytes) -> bytes | None:
        offset = 8 * header.fragment_offset
        if offset not in self.by_offset:
            self.by_offset[offset] = part
            self.missing += (0 if header.more_fragments else offset + len(part)) - len(part)
        return None if self.missing else b"".join(self.by_offset[start] for start in sorted(self.by_offset))


class IPLayer:
    def __init__(self, interface: "Interface") -> None:
        self.sockets: dict[int, UDPSocket] = {}  # by port
        self.pings: dict[int, Callable[[int, bytes], None]] = {}  # by identifier; each takes a sequence and data
        self._interface = interface
        self._numbers = itertools.count(1)
        self._unfinished: dict[tuple[int, ...], _Pieces] = {}  # the oldest first

    def next_number(self) -> int:
        return next(self._numbers) & 0xFFFF

    def is_broadcast(self, ip: IPv4Address) -> bool:
        network = self._interface.address.network
        return ip == _EVERYONE or (ip == network.broadcast_address and network.num_addresses > 2)

    def require_route(self, what: str, ip: IPv4Address) -> None:
        interface = self._interface
        if not interface.is_up:
            raise Refusal(what, f"{interface} is down", "call up()", errno=errno.ENETDOWN)
        if not (ip in interface.address.network or ip.is_multicast or ip == _EVERYONE):
            why = f"{ip} is not in {interface.address.network}, the network of {interface}"
            raise Refusal(what, why, "give both interfaces addresses in one network", errno=errno.ENETUNREACH)

    def send(self, ip: IPv4Address, protocol: Protocol, payload: bytes) -> None:
        interface = self._interface
        datagram = Datagram(interface.ip, ip, protocol, self.next_number(), payload)
        if ip == interface.ip:
            self._deliver(datagram)
        elif ip.is_multicast or self.is_broadcast(ip):
            interface.send_ip(datagram, interface.group_address(ip))
            self._deliver(datagram)
        else:
            interface.neighbours.send(datagram)

    def receive(self, packet: bytes) -> None:
        if (parsed := packets.parse_ipv4(packet)) is None:
            self._interface.stats.rx_errors += 1
            return
        header, part = parsed
        payload = self._reassemble(header, part) if header.more_fragments or header.fragment_offset else part
        if payload is not None:
            ends = IPv4Address(header.source), IPv4Address(header.destination)
            self._deliver(Datagram(*ends, header.protocol, header.identification, payload))

    def _reassemble(self, header: IPv4, part: bytes) -> bytes | None:
        now, unfinished = self._interface.fabric.now, self._unfinished
        for key in list(itertools.takewhile(lambda key: unfinished[key].expires < now, unfinished)):
            del unfinished[key]
        key = header.source, header.destination, header.protocol, header.identification
        whole = unfinished.setdefault(key, _Pieces(now + _REASSEMBLY_SECONDS)).add(header, part)
        if whole is not None:
            del unfinished[key]
        return whole

    def _deliver(self, datagram: Datagram) -> None:
        ip, own = datagram.destination, self._interface.ip
        if datagram.protocol == Protocol.UDP and (udp := packets.parse_udp(datagram)):
            header, data = udp
            socket = self.sockets.get(header.destination_port)
            if socket is not None and (ip == own or ip in socket.groups or self.is_broadcast(ip)):
                socket.deliver(data, (str(datagram.source), header.source_port))
        elif datagram.protocol == Protocol.ICMP and (icmp := packets.parse_echo(datagram.payload)):
            if ip == own:
                self._take_echo(datagram.source, *icmp)
        else:
            self._interface.stats.rx_errors += 1

    def _take_echo(self, source: IPv4Address, echo: Echo, data: bytes) -> None:
        if echo.type == ECHO_REQUEST:
            self.send(source, Protocol.ICMP, echo.replace(type=ECHO_REPLY).seal(data))
        elif echo.type == ECHO_REPLY and echo.identifier in self.pings:
            self.pings[echo.identifier](echo.sequence, data)
