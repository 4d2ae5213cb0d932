"""Who has which LID, GID and IP address."""

import ipaddress
from collections.abc import Callable, Hashable, Iterator
from typing import TYPE_CHECKING

from .._engine.enums import QPType
from ..device import Device, Port

if TYPE_CHECKING:
    from ..fabric import Fabric, Host

_HOSTS_PER_OCTET = 254
_FIRST_OCTET = 10


def ports_of(host: "Host") -> list[Port]:
    return [port for device in host.devices for port in device.ports.values()]


def _lids(port: Port) -> range:
    settings = port.raw_info.settings
    return range(settings.lid, settings.lid + (1 << settings.lmc)) if settings.lid else range(0)


class Directory:
    """Host n has 127.0.10.(n+1). The third number goes up after 254 hosts, and the second counts a host's ports."""

    def __init__(self, fabric: "Fabric") -> None:
        self._fabric = fabric
        self._hosts: list[Host] = []
        self._numbers: dict[Host, int] = {}
        self._ports: dict[Host, list[Port]] = {}  # in the order of their addresses, removed ones included
        self._index: dict[Hashable, Port] = {}

    def ports(self) -> Iterator[Port]:
        return (port for host in self._fabric.hosts.values() for port in ports_of(host))

    def _find(self, key: Hashable, still_has: Callable[[Port], bool]) -> Port | None:
        if key not in self._index or not still_has(self._index[key]):
            self._index = {name: port for port in self.ports() for name in (port.guid.to_bytes(8), *_lids(port))}
        return self._index.get(key)

    def by_lid(self, lid: int) -> Port | None:
        return self._find(lid, lambda port: lid in _lids(port))

    def by_gid(self, gid: bytes) -> Port | None:
        return self._find(gid[8:], lambda port: True)

    def rouse(self, lid: int, *, is_sm: bool) -> None:
        """A real host's QP1 is always there. Ours is made just before the first MAD is sent to it."""
        sm = self._fabric.sm
        port = sm.port if lid and is_sm and sm.running else self.by_lid(lid)
        if port is None or not isinstance(device := port.node, Device):
            return
        if (port.number, QPType.GSI) not in device.special_qps:
            device.host.mad.prepare(port)

    def rouse_sm(self) -> None:
        """Likewise the QP0 on which the built-in SM answers SMInfo."""
        sm = self._fabric.sm
        if sm.running and sm.ports() and isinstance(device := sm.port.node, Device):
            device.host.mad.prepare(sm.port, QPType.SMI)

    def _catch_up(self) -> None:
        if len(self._hosts) != len(self._fabric.hosts):
            self._hosts = list(self._fabric.hosts.values())
            self._numbers = {host: number for number, host in enumerate(self._hosts)}

    def _addressed_ports(self, host: "Host") -> list[Port]:
        known = self._ports.setdefault(host, [])
        known += [port for port in ports_of(host) if port not in known]
        return known

    def address(self, host: "Host", port: Port | None = None) -> ipaddress.IPv4Address:
        self._catch_up()
        high, low = divmod(self._numbers[host], _HOSTS_PER_OCTET)
        place = 0 if port is None else self._addressed_ports(host).index(port)
        return ipaddress.IPv4Address(bytes([127, place, _FIRST_OCTET + high, low + 1]))

    def by_address(self, address: ipaddress.IPv4Address) -> Port | None:
        self._catch_up()
        network, place, high, low = address.packed
        number = (high - _FIRST_OCTET) * _HOSTS_PER_OCTET + low - 1
        if network != 127 or not 1 <= low <= _HOSTS_PER_OCTET or not 0 <= number < len(self._hosts):
            return None
        host = self._hosts[number]
        ports = self._addressed_ports(host)
        return ports[place] if place < len(ports) and ports[place] in ports_of(host) else None
