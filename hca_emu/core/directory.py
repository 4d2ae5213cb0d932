"""Who has which LID, GID and IP address."""

import ipaddress
import itertools
from collections.abc import Callable, Hashable, Iterator
from typing import TYPE_CHECKING

from .._engine.enums import QPType
from ..device import Device, Port
from ..device.gids import gid_of
from ..verbs import AddressVector
from .host import KernelHost, host_of

if TYPE_CHECKING:
    from ..device.netdev import NetDevice
    from .fabric import CoreFabric

_HOSTS_PER_OCTET = 254
_FIRST_OCTET = 10


def ports_of(host: KernelHost) -> list[Port]:
    return [port for device in host.devices for port in device.ports.values()]


def _lids(port: Port) -> range:
    settings = port.raw_info.settings
    return range(settings.lid, settings.lid + (1 << settings.lmc)) if settings.lid else range(0)


class AddressDirectory:
    """Host n has 127.0.10.(n+1). The third number goes up after 254 hosts, and the second counts a host's ports."""

    def __init__(self, fabric: "CoreFabric") -> None:
        self._fabric = fabric
        self._hosts: list[KernelHost] = []
        self._numbers: dict[KernelHost, int] = {}
        self._ports: dict[KernelHost, list[Port]] = {}  # in the order of their addresses, removed ones included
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
        if ethernet := self._fabric.ethernet:
            ethernet.catch_up()
            owner: NetDevice | None = ethernet.owners.get(gid)
            return owner.port if owner and not owner.device.removed else None
        return self._find(gid[8:], lambda port: True)

    def prepare_qp1(self, av: AddressVector, *, is_sm: bool) -> None:
        """A real host's QP1 is always there. Ours is made just before the first MAD is sent to it."""
        if self._fabric.engine.is_ethernet:
            port = None if av.dgid is None else self.by_gid(av.dgid)
        else:
            sm = self._fabric.sm
            port = sm.port if av.dlid and is_sm and sm.running else self.by_lid(av.dlid)
        if port is None or not isinstance(device := port.node, Device):
            return
        if (port.number, QPType.GSI) not in device.special_qps:
            host_of(device).mad.prepare(port)

    def prepare_sm_qp0(self) -> None:
        """Create, just in time, the QP0 on which the built-in SM answers SMInfo."""
        sm = self._fabric.sm
        if sm.running and sm.ports() and isinstance(device := sm.port.node, Device):
            host_of(device).mad.prepare(sm.port, QPType.SMI)

    def _catch_up(self) -> None:
        hosts = self._fabric.hosts
        assert isinstance(hosts, dict)
        for host in reversed(list(itertools.islice(reversed(hosts.values()), len(hosts) - len(self._hosts)))):
            self._numbers[host] = len(self._hosts)
            self._hosts.append(host)

    def _addressed_ports(self, host: KernelHost) -> list[Port]:
        known = self._ports.setdefault(host, [])
        known += [port for port in ports_of(host) if port not in known]
        return known

    def address(self, host: KernelHost, port: Port | None = None) -> ipaddress.IPv4Address:
        """On RoCE, where addresses can be changed, the first IPv4 one that the port has now."""
        netdev = (port or host.port).netdev if host.devices else None
        present = (ip for ip in (netdev.addresses if netdev else ()) if isinstance(ip, ipaddress.IPv4Address))
        return next(present, None) or self.first_address(host, port)

    def first_address(self, host: KernelHost, port: Port | None = None) -> ipaddress.IPv4Address:
        self._catch_up()
        high, low = divmod(self._numbers[host], _HOSTS_PER_OCTET)
        index = 0 if port is None else self._addressed_ports(host).index(port)
        return ipaddress.IPv4Address(bytes([127, index, _FIRST_OCTET + high, low + 1]))

    def by_address(self, address: ipaddress.IPv4Address) -> Port | None:
        if self._fabric.engine.is_ethernet:
            return self.by_gid(gid_of(address))
        self._catch_up()
        network, index, high, low = address.packed
        number = (high - _FIRST_OCTET) * _HOSTS_PER_OCTET + low - 1
        if network != 127 or not 1 <= low <= _HOSTS_PER_OCTET or not 0 <= number < len(self._hosts):
            return None
        host = self._hosts[number]
        ports = self._addressed_ports(host)
        return ports[index] if index < len(ports) and ports[index] in ports_of(host) else None
