"""Which switches the SM can reach, and the switches' unicast tables."""

from collections.abc import Iterable

from .._engine import Engine
from .._engine.enums import PortState
from ..device import Node, Port
from .lids import LidTable, lid_block

_NOWHERE = (0, 255)
_DOWN = PortState.DOWN


def _switch_port_of(end: Port) -> Port | None:
    """The port by which a switch hands over the packets for an end port."""
    if end.node.is_switch:
        return end
    return end.peer if end.peer is not None and end.peer.node.is_switch else None


def is_trunk(port: Port) -> bool:
    return port.node.is_switch and port.peer is not None and port.peer.node.is_switch


class Routing:
    def __init__(self, engine: Engine) -> None:
        self.trunks: dict[Node, list[Port]] = {}  # each switch's ports that lead to other switches
        self.uplinks: dict[Node, Port | None] = {}  # a spanning tree of the reachable switches
        self._engine = engine
        self._sm_port: Port | None = None
        self._indexes: dict[Node, int] = {}
        self._refs: list[int] = []
        self._exits: dict[Port, tuple[int, int]] = {}  # each new switch needs those of all the end ports again

    def add_cable(self, port: Port, peer: Port) -> None:
        """Note a switch's end of a new cable."""
        self.trunks.setdefault(port.node, []).extend([port] if peer.node.is_switch else [])

    def explore(self, sm_port: Port) -> None:
        first = _switch_port_of(sm_port)
        self._sm_port = sm_port
        self._span([first.node] if first is not None and sm_port.raw_info.state != _DOWN else [])

    def explore_all(self) -> None:
        """With no SM, every switch is reachable, and each part of a split fabric has its own tree."""
        self._span(self.trunks)

    def _span(self, roots: Iterable[Node]) -> None:
        uplinks: dict[Node, Port | None] = {}
        for root in (root for root in roots if root not in uplinks):
            uplinks[root], found = None, [root]
            for switch in found:
                for port in self.trunks[switch]:
                    far = port.peer
                    if far is not None and far.node not in uplinks and port.raw_info.state != _DOWN:
                        uplinks[far.node] = far
                        found.append(far.node)
        self.uplinks = uplinks
        self._indexes = {switch: index for index, switch in enumerate(uplinks)}
        before, self._refs = self._refs, [switch.ref for switch in uplinks]
        if self._refs[: len(before)] != before:
            self._exits.clear()

    def is_reachable(self, port: Port) -> bool:
        """Whether an SMP from the SM could get to the port, if its own link is up."""
        peer, sm_port = port.peer, self._sm_port
        return (
            port.node in self.uplinks
            or port is sm_port
            or bool(peer and (peer is sm_port or peer.node in self.uplinks))
        )

    def route(self, lids: LidTable, ends: Iterable[Port]) -> None:
        """Tell every reachable switch the way to these ports, and have it forget the LIDs that were released."""
        gone = [(*_NOWHERE, *block) for block in lids.released]
        new_owners = [lids.owners[lid] for block in lids.released for lid in lid_block(*block) if lid in lids.owners]
        exits, blocks = self._exits, lids.of
        routes = [(exits.get(end) or self._exit(end)) + blocks[end] for end in dict.fromkeys((*ends, *new_owners))]
        destinations = gone + sorted(routes)
        lids.released.clear()
        if self._refs and destinations:
            self._engine.route(self._refs, destinations)

    def _exit(self, end: Port) -> tuple[int, int]:
        port = _switch_port_of(end)
        if port is None or port.node not in self._indexes:
            return _NOWHERE
        self._exits[end] = self._indexes[port.node], port.number
        return self._exits[end]

    def branch(self, end: Port) -> list[Port]:
        """The switch ports, in both directions, that join a reachable end port to the root of the tree."""
        port = _switch_port_of(end)
        ports = [port] if port else []
        while port and (uplink := self.uplinks[port.node]) and (port := uplink.peer):
            ports += [uplink, port]
        return ports
