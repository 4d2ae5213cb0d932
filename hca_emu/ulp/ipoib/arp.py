"""The neighbour table: IP addresses to link addresses."""

from collections import deque
from ipaddress import IPv4Address
from typing import TYPE_CHECKING

from ..module import DelayedWork
from .packets import ARP_REPLY, ARP_REQUEST, INFINIBAND_ARP, Arp, Datagram, EtherType, LinkAddress

if TYPE_CHECKING:
    from .interface import Interface

_REACHABLE_SECONDS = 30
_PROBES = 3  # a second apart
_MAX_UNRESOLVED = 101


class _Neighbour:
    def __init__(self) -> None:
        self.link: LinkAddress | None = None
        self.confirmed_until = 0.0
        self.probe: DelayedWork | None = None
        self.unresolved: deque[Datagram] = deque()

    def stop_probing(self) -> None:
        if self.probe is not None:
            self.probe.cancel()
            self.probe = None


class Neighbours:
    """An entry that is no longer confirmed stays in use while it is probed again."""

    def __init__(self, interface: "Interface") -> None:
        self._interface = interface
        self._table: dict[IPv4Address, _Neighbour] = {}

    def known(self) -> dict[IPv4Address, LinkAddress]:
        return {ip: neighbour.link for ip, neighbour in self._table.items() if neighbour.link is not None}

    def send(self, datagram: Datagram) -> None:
        interface, ip = self._interface, datagram.destination
        neighbour = self._table.get(ip) or self._table.setdefault(ip, _Neighbour())
        if neighbour.link is not None:
            interface.send_ip(datagram, neighbour.link)
        else:
            neighbour.unresolved.append(datagram)
            if len(neighbour.unresolved) > _MAX_UNRESOLVED:
                neighbour.unresolved.popleft()
                interface.stats.tx_dropped += 1
        if neighbour.probe is None and interface.fabric.now >= neighbour.confirmed_until:
            self._probe(ip, _PROBES)

    def _probe(self, ip: IPv4Address, left: int) -> None:
        if not left:
            self._forget(ip)
            return
        self._table[ip].probe = self._interface.work.later(1, lambda: self._probe(ip, left - 1))
        self._send_arp(ARP_REQUEST, ip, self._interface.broadcast_address)

    def _send_arp(self, operation: int, ip: IPv4Address, to: LinkAddress) -> None:
        interface = self._interface
        packet = INFINIBAND_ARP.replace(
            operation=operation,
            sender_link=bytes(interface.link_address),
            sender_ip=int(interface.ip),
            target_link=b"" if to.is_group else bytes(to),
            target_ip=int(ip),
        )
        interface.transmit(EtherType.ARP, bytes(packet), to)

    def receive(self, packet: Arp) -> None:
        interface, ip, link = self._interface, IPv4Address(packet.sender_ip), LinkAddress.unpack(packet.sender_link)
        if link.is_group:
            return
        if packet.operation == ARP_REQUEST and packet.target_ip == int(interface.ip):
            self._table.setdefault(ip, _Neighbour())
            self._send_arp(ARP_REPLY, ip, link)
        if neighbour := self._table.get(ip):
            neighbour.link = link
            # Only a reply shows that the way there works.
            if packet.operation == ARP_REPLY or not neighbour.confirmed_until:
                neighbour.confirmed_until = interface.fabric.now + _REACHABLE_SECONDS
                neighbour.stop_probing()
            while neighbour.unresolved:
                interface.send_ip(neighbour.unresolved.popleft(), link)

    def _forget(self, ip: IPv4Address) -> None:
        neighbour = self._table.pop(ip)
        neighbour.stop_probing()
        self._interface.stats.tx_dropped += len(neighbour.unresolved)

    def clear(self) -> None:
        for ip in list(self._table):
            self._forget(ip)
