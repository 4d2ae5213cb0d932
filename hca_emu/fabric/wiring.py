"""Adding switches and cables to a fabric, and finding them by name."""

import errno
from typing import TYPE_CHECKING

from .._engine import MAX_PORTS
from ..device import Device, Identity, Link, Node, Port, Profile
from ..device.profile import LANE_SPEEDS, LINK_WIDTH_CODES
from ..errors import BusyError, ExhaustedError, InputError, Refusal, check_range, check_type
from ..sim import to_ns
from ..subnet.sm import PortLike, ports_at
from .switch import Switch

if TYPE_CHECKING:
    from .fabric import Fabric
    from .host import Host

MAX_SWITCHES = 8192
_UPLINK = Switch.MAX_PORTS


def latency_ns(latency: float) -> int:
    if not 0 <= latency <= 1:
        raise InputError(f"latency must be between 0 and 1 second, not {latency}")
    return to_ns(latency)


class Wiring:
    def __init__(self, fabric: "Fabric") -> None:
        self.switches: dict[str, Switch] = {}
        self.links: list[Link] = []
        self._fabric = fabric
        self._default: Switch | None = None  # the switch that the next host is cabled to
        self._spine: Switch | None = None  # joins the default switches, once there are two

    def require_name(self, what: str, name: str) -> None:
        if not isinstance(name, str):
            raise TypeError(f"cannot {what}: a name must be a str, not {type(name).__name__}")
        if name in self._fabric.hosts or name in self.switches:
            raise Refusal(what, f"there is a host or switch named {name!r}", "choose another", errno=errno.EEXIST)

    def require_room(self, what: str, *, switches: int, lids: int, ports: int) -> None:
        self._fabric.network.require_lids(what, lids)
        if len(self.switches) + switches > MAX_SWITCHES:
            raise ExhaustedError(what, f"a fabric has at most {MAX_SWITCHES} switches", errno=errno.ENOSPC)
        if ports > self._fabric.engine.ports_left():
            raise ExhaustedError(what, f"a fabric has at most {MAX_PORTS} ports", errno=errno.ENOSPC)

    def add_switch(self, name: str | None, ports: int, identity: Identity | None = None) -> Switch:
        name = self._unused_name("switch") if name is None else name
        what = f"add switch {name!r}"
        self.require_name(what, name)
        ports = check_range(what, "ports", ports, 1, Switch.MAX_PORTS)
        self.require_room(what, switches=1, lids=1, ports=ports + 1)
        self.switches[name] = switch = Switch(self._fabric, name, ports, identity)
        return switch

    def _unused_name(self, stem: str) -> str:
        number = 0
        while f"{stem}{number}" in self.switches or f"{stem}{number}" in self._fabric.hosts:
            number += 1
        return f"{stem}{number}"

    # Cables

    def add_link(self, one: PortLike, other: PortLike, width: int | None, speed: str | None, latency: float) -> Link:
        what = f"link {one} to {other}"
        first = self._free_port(what, one, None)
        ends = first, self._free_port(what, other, first)
        profiles = [end.node.profile for end in ends if isinstance(end.node, Device)]
        if width is None:
            width = min((profile.link_width for profile in profiles), default=4)
        if speed is None:
            speed = min((profile.lane_speed for profile in profiles), key=LANE_SPEEDS.__getitem__, default="EDR")
        for name, value, choices in (("width", width, LINK_WIDTH_CODES), ("speed", speed, LANE_SPEEDS)):
            if value not in choices:
                raise InputError(f"{name} must be one of {', '.join(map(str, choices))}, not {value!r}")
        self._fabric.network.require_lids(what, sum(not end.node.is_switch or not _is_cabled(end.node) for end in ends))
        return self.lay(*ends, width, speed, latency_ns(latency))

    def lay(self, one: Port, other: Port, width: int, speed: str, delay_ns: int = 0, *, up: bool = True) -> Link:
        link = Link(one, other, width, speed, delay_ns)
        self.links.append(link)
        self._fabric.network.adopt(one, other)
        if up:
            link.plug(True)
        return link

    def _free_port(self, what: str, target: PortLike, taken: Port | None) -> Port:
        ports = ports_at(target)
        if any(port.node.engine is not self._fabric.engine for port in ports):
            raise Refusal(what, f"{target} belongs to another fabric")
        if isinstance(target, Switch):
            ports = [target.port(number) for number in range(1, target.num_ports + 1)]
        for port in ports:
            if port.number and port.peer is None and port is not taken:
                if isinstance(port.node, Device):
                    port.node.require_working(what)
                return port
        why = f"{target} {'cannot take another cable' if isinstance(target, Port) else 'has no free port'}"
        raise BusyError(what, why, "name another, or add hosts with cabled=False")

    def make_default_room(self, what: str, ports: int) -> None:
        """Refuses if plug_in() might fail for one of this many ports."""
        default = self._default = self._default or self.add_switch(None, Switch.MAX_PORTS)
        switches = 0 if len(default.ports) + ports <= _UPLINK else 2
        self.require_room(what, switches=switches, lids=ports + switches, ports=ports + 1 + switches * 255)

    def plug_in(self, port: Port, profile: Profile) -> None:
        """Cable a port to the default switch. When that is full there is another, and a spine to join them."""
        assert self._default is not None
        free = self._default.free_port()
        if free is None or free.number == _UPLINK:
            if self._spine is None:
                self._spine = self.add_switch(self._unused_name("spine"), Switch.MAX_PORTS)
                self.add_link(self._default, self._spine, profile.link_width, profile.lane_speed, 0)
            self._default = self.add_switch(None, Switch.MAX_PORTS)
            self.add_link(self._default.port(_UPLINK), self._spine, profile.link_width, profile.lane_speed, 0)
            free = self._default.port(1)
        self.lay(port, free, profile.link_width, profile.lane_speed)

    # Names

    def find_links(self, name: str, to: str | None) -> list[Link]:
        ports = ports_at(self.find_target(name))
        if to is not None:
            peers = set(ports_at(self.find_target(to)))
            ports = [port for port in ports if port.peer in peers]
        if links := dict.fromkeys(port.link for port in ports if port.link is not None):
            return list(links)
        why = f"{name} has no cable" + ("" if to is None else f" to {to}")
        raise Refusal("find a link", why, errno=errno.ENOLINK)

    def find_target(self, name: str) -> PortLike:
        """HOST, HOST/DEVICE or SWITCH, and then perhaps :PORT. A name may itself hold those signs."""
        check_type("find a host, switch or port", "name", name, str)
        stem, _, number = name.rpartition(":")
        if not (stem and number.isdecimal()) or name in self.switches or name in self._fabric.hosts:
            return self._find_node(name)
        node = self._find_node(stem)
        return (node if isinstance(node, Device | Switch) else node.device).port(int(number))

    def _find_node(self, name: str) -> "Host | Device | Switch":
        hosts = self._fabric.hosts
        host, _, device = name.rpartition("/")
        if node := self.switches.get(name) or hosts.get(name):
            return node
        if host in hosts:
            return hosts[host].find_device(device)
        import difflib

        near = "".join(f", as in {one!r}" for one in difflib.get_close_matches(name, [*hosts, *self.switches], 1))
        fix = f"name HOST, HOST/DEVICE or SWITCH{near}, with :PORT for one port"
        raise Refusal(f"find {name!r}", "there is no host or switch of that name", fix, errno=errno.ENODEV)


def _is_cabled(node: Node) -> bool:
    return any(port.link is not None for port in node.ports.values())
