"""The SM sweep: find the ports that have changed, give them addresses, and route to them.

An *end port* has addresses: it is an HCA's, or a switch's port 0. A port that enters INIT is configured at one step,
armed at the next and activated at the third.
"""

from collections.abc import Collection, Iterable

from .._engine import Engine
from .._engine.enums import PortState
from ..device import Port
from ..device.node import write_is_sm, write_settings, write_state
from .lids import LidTable
from .multicast import Multicast
from .partitions import pkey_table
from .routing import Routing, is_trunk

_SUBNET_TIMEOUT = 18
_DOWN, _ARMED, _ACTIVE = PortState.DOWN, PortState.ARMED, PortState.ACTIVE


class SubnetState:
    def __init__(self, engine: Engine) -> None:
        self.sm_port: Port | None = None
        self.prefix = 0xFE80 << 48
        self.partitions: dict[int, dict[Port, bool]] = {}
        self.lids = LidTable()
        self.routing = Routing(engine)
        self.multicast = Multicast(self.routing)
        self.ends: dict[Port, None] = {}  # every end port that has a cable
        self.known: dict[Port, tuple[int, ...]] = {}  # the reachable end ports, with the settings that they were given
        self._cabled: list[Port] = []
        self.changed: dict[Port, None] = {}  # ports whose link has gone down or come up since the last SM sweep
        self._must_explore = True
        self._configured: list[Port] = []
        self._armed: list[Port] = []

    @property
    def has_work(self) -> bool:
        return bool(self.changed or self._configured or self._armed)

    def adopt(self, port: Port, peer: Port) -> None:
        """One end of a new cable."""
        self.ends[port.node.ports[0] if port.node.is_switch else port] = None
        if port.node.is_switch:
            self.routing.add_cable(port, peer)
        self._cabled.append(port)
        self.changed[port] = None

    def find_sm_port(self) -> Port | None:
        """Unless it was told otherwise, the SM runs on the first switch, or else on the first port."""
        if self.sm_port is None:
            switch = next(iter(self.routing.trunks), None)
            self.sm_port = switch.ports[0] if switch else next(iter(self.ends), None)
        return self.sm_port

    def forget(self) -> None:
        """The SM has stopped. The fabric keeps what it was told."""
        if self.sm_port is not None:
            write_is_sm(self.sm_port, is_sm=False)
        self.known.clear()
        self.changed.clear()
        self._configured, self._armed = [], []
        self._must_explore = True

    def step(self) -> None:
        for port in self._armed:
            write_state(port, _ACTIVE)
        configured, self._configured, self._armed = self._configured, [], []
        for port in configured:
            if port not in self.changed:
                write_state(port, _ARMED)
                self._armed.append(port)
        if self.changed:
            self.sweep()

    def sweep(self, also: Iterable[Port] = ()) -> None:
        """Look at the ports that have changed, at those that this makes reachable or unreachable, and at `also`."""
        if (sm_port := self.find_sm_port()) is None:
            return
        changed, self.changed = self.changed, {}
        ports = [*changed, *also]
        reshaped = self._must_explore or sm_port in changed or any(map(is_trunk, changed))
        if reshaped:
            ports += self._explore(sm_port)
        ends = self._check_ports(dict.fromkeys(ports), changed)
        self._assign_lids(ends)
        moved = [port for port in ends if self._configure(port, sm_port)]
        self.routing.route(self.lids, self.lids.of if reshaped else moved)
        if reshaped:
            self.multicast.follow_tree()

    def reregister(self, port: Port) -> None:
        write_settings(port, self.known[port], reregister=True)

    def _explore(self, sm_port: Port) -> list[Port]:
        """Returns the ports that may have become reachable or unreachable."""
        before = self.routing.uplinks
        self.routing.explore(sm_port)
        if self._must_explore:
            self._must_explore = False
            write_is_sm(sm_port, is_sm=True)
            return [*self.ends, *self._cabled]
        after = self.routing.uplinks
        switches = [switch for switch in (*before, *after) if (switch in before) != (switch in after)]
        return [end for switch in switches for port in switch.ports.values() for end in (port, port.peer) if end]

    def _check_ports(self, ports: Iterable[Port], changed: Collection[Port]) -> list[Port]:
        """Queue the reachable ports that are not yet ACTIVE, and return the reachable end ports."""
        ends = []
        for port in ports:
            state = port.raw_info.state
            is_reachable = state != _DOWN and self.routing.is_reachable(port)
            if is_reachable and state != _ACTIVE:
                self._configured.append(port)
            if is_reachable and port in self.ends:
                ends.append(port)
            # A port that has been down or unreachable loses its groups, and counts as new when it is next seen.
            if port in self.known and (port in changed or not is_reachable):
                del self.known[port]
                self.multicast.drop_port(port)
        return ends

    def _assign_lids(self, ports: list[Port]) -> None:
        """A port keeps the LID that another SM gave it. Of the rest, hosts get the low ones."""
        lids = self.lids
        new = sorted((port for port in ports if port not in lids.of), key=lambda port: port.node.is_switch)
        for port in new:
            settings = port.raw_info.settings
            lids.offer(port, settings.lid, settings.lmc)
        for port in new:
            if port not in lids.of:
                lids.renew(port)

    def _configure(self, port: Port, sm_port: Port) -> bool:
        """True if its addresses were set."""
        if self.partitions:
            port.write_pkeys(pkey_table(port, self.partitions, is_sm=port is sm_port)[: port.node.pkey_table_size])
        (lid, lmc), before = self.lids.of[port], self.known.get(port)
        self.known[port] = settings = (self.prefix, lid, self.lids.of[sm_port][0], lmc, 0, _SUBNET_TIMEOUT)
        if settings != before:
            write_settings(port, settings, reregister=before is None)
        return settings != before
