"""What Ethernet switches do by themselves: find the way to each port, and pass multicast along a spanning tree."""

import errno

from .._engine import FIRST_MULTICAST_LID
from ..core.fabric import CoreFabric
from ..core.host import host_of
from ..device import Device, Port, Profile
from ..device.netdev import NetDevice, check_mtu
from ..errors import ExhaustedError, UnsupportedError
from ..sim import Timer
from .lids import UNICAST_LIDS, LidTable
from .multicast import Multicast, MulticastTree
from .routing import Routing, is_trunk

_FIRST_GIDS = 4  # a link-local and an IPv4 address, for each version


class Ethernet:
    """`fabric.network` on RoCE. It catches up with changes in the same instant, or sooner if anyone looks."""

    on_its_way = True  # a port whose link is up is ACTIVE

    def __init__(self, fabric: CoreFabric, mtu: int) -> None:
        self.owners: dict[bytes, NetDevice] = {}  # of each address, as a GID
        self.awaiting_addresses: dict[NetDevice, Timer] = {}
        self._fabric, self._mtu = fabric, check_mtu("make a fabric", mtu)
        self._eth_ids = LidTable()
        self._routing = Routing(fabric.engine)
        self._multicast = Multicast(self._routing)
        # Ports that want any group are sent them all, and their HCAs filter.
        self._listeners = self._multicast.groups[b""] = MulticastTree(FIRST_MULTICAST_LID)
        self._listeners.is_kept = True
        self._new: list[NetDevice] = []
        self._changed: dict[Port, None] = {}
        self._is_reshaped = False
        self._timer: Timer | None = None

    def __repr__(self) -> str:
        return f"<Ethernet of {len(self._eth_ids.of)} ports>"

    @property
    def busy(self) -> bool:
        return self._timer is not None or bool(self.awaiting_addresses)

    # Building

    def fit(self, profile: Profile) -> Profile:
        """The profile as it is on Ethernet."""
        if profile.roce_gid_tbl_len < _FIRST_GIDS:
            fix = f"use generic, mlx4 or mlx5, or set roce_gid_tbl_len to {_FIRST_GIDS} or more"
            raise UnsupportedError("add a device", f"the {profile.name} profile has no RoCE", fix)
        return profile._replace(gid_tbl_len=profile.roce_gid_tbl_len, max_pkeys=1)

    def require_lids(self, what: str, count: int) -> None:
        if count > UNICAST_LIDS - len(self._eth_ids.of):
            raise ExhaustedError(what, f"a RoCE fabric has at most {UNICAST_LIDS} ports", errno=errno.ENOSPC)

    def suggest_lid(self, port: Port, lid: int, lmc: int) -> None:
        """A topology file's LIDs mean nothing here."""

    def install(self, device: Device) -> None:
        self.require_lids(f"add {device.name}", len(device.ports))
        for port in device.ports.values():
            self._eth_ids.renew(port)
            port.netdev = NetDevice(self, port, self._eth_ids.of[port][0], self._mtu)
            device.engine.eth_port_names[port.netdev.eth_id] = port
            self._new.append(port.netdev)
        self._plan()

    def adopt(self, one: Port, other: Port) -> None:
        for end, far in ((one, other), (other, one)):
            if end.node.is_switch:
                self._is_reshaped |= end.node not in self._routing.trunks
                self._routing.add_cable(end, far)
            self.link_changed(end)

    # Changes

    def link_changed(self, port: Port) -> None:
        self._changed[port] = None
        self._plan()

    def _plan(self) -> None:
        scheduler = self._fabric.scheduler
        self._timer = self._timer or scheduler.call_at(scheduler.now_ns, self.catch_up)

    def catch_up(self) -> None:
        if self._timer is None:
            return
        self._timer.cancel()
        new, changed = self._new, self._changed
        self._timer, self._new, self._changed = None, [], {}
        self._route(list(changed))
        for netdev in new:
            changed.pop(netdev.port, None)
            if self._fabric.hosts.get(netdev.host.name) is netdev.host:
                netdev.boot(self._fabric.directory.first_address(host_of(netdev.device), netdev.port))
        for port in changed:
            if port.netdev is not None:
                port.netdev.follow_link()

    def _route(self, changed: list[Port]) -> None:
        ends = [port for port in changed if port.netdev is not None]
        if self._is_reshaped or any(map(is_trunk, changed)):
            self._is_reshaped, ends = False, list(self._eth_ids.of)
            self._routing.explore_all()
        self._routing.route(self._eth_ids, ends)
        if ends:
            self._multicast.follow_tree()

    # Multicast

    def listen(self, port: Port) -> None:
        self.catch_up()
        self._multicast.join(self._listeners, port)

    def stop_listening(self, port: Port) -> None:
        self._multicast.leave(b"", port)
