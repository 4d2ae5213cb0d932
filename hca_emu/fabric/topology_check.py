"""What a topology file says of its nodes and cables: checking that it fits together, and choosing names."""

import re
from collections import Counter
from typing import NamedTuple

from .._engine import MAX_PORTS
from ..device import Identity
from ..device.profile import LANE_SPEEDS
from .topology import CablePlan, NodePlan, Topology, TopologyError
from .wiring import MAX_SWITCHES

End = tuple[str, int]  # a node's id, and a port

# Linux hosts describe an HCA as "node01 HCA-1" or "node01 mlx5_0". Others keep the vendor's text, which names no host.
_HOST_AND_DEVICE = re.compile(r"([^\s/]+)(?:\s+(?:(hca-\d{1,9})|([a-z][\w.-]{0,61}\d)))?", re.IGNORECASE | re.ASCII)


class Mode(NamedTuple):
    width: int | None
    speed: str | None


class NodeEntry:
    def __init__(
        self, node_id: str, kind: str, ports: int, description: str, identity: Identity, location: str
    ) -> None:
        self.id, self.kind, self.ports, self.location = node_id, kind, ports, location
        self.description = description or node_id
        self.identity = identity
        self.lids: dict[int, tuple[int, int]] = {}
        self.port_guids: dict[int, int] = {}


class _Cable:
    def __init__(self, ends: tuple[End, End], mode: Mode, location: str) -> None:
        self.ends, self.mode, self.location = ends, mode, location
        self.is_up = True


def _shown(end: End) -> str:
    return f'"{end[0]}"[{end[1]}]'


def _slower(one: Mode, other: Mode) -> Mode:
    widths, speeds = filter(None, (one.width, other.width)), filter(None, (one.speed, other.speed))
    return Mode(min(widths, default=None), min(speeds, key=LANE_SPEEDS.__getitem__, default=None))


def _in_natural_order(text: str) -> list[tuple[str, int]]:
    return [(letters, int(digits or 0)) for letters, digits in re.findall(r"(\D*)(\d*)", text)]


def _require_ports(count: int, location: str) -> None:
    if count > MAX_PORTS:
        raise TopologyError(f"{location}: a fabric has at most {MAX_PORTS} ports")


class TopologyChecker:
    def __init__(self) -> None:
        self.records: dict[str, NodeEntry] = {}
        self._cables: dict[End, _Cable] = {}  # by both ends
        self._switches = self._ports = 0

    def add_node(self, record: NodeEntry) -> None:
        if (first := self.records.setdefault(record.id, record)) is not record:
            raise TopologyError(
                f'{record.location}: "{record.id}" is described twice; the first is at {first.location}'
            )
        self._switches += record.kind == "switch"
        self._ports += record.ports + 1  # the engine gives every node a port 0
        if self._switches > MAX_SWITCHES:
            raise TopologyError(f"{record.location}: a fabric has at most {MAX_SWITCHES} switches")
        _require_ports(self._ports, record.location)

    def add_cable(self, near: End, far: End, mode: Mode, location: str) -> None:
        """A file tells of a cable from each end, though one is enough."""
        if near == far:
            raise TopologyError(f"{location}: {_shown(near)} is cabled to itself")
        for end, other in ((near, far), (far, near)):
            cable = self._cables.get(end)
            if cable is not None and other not in cable.ends:
                if cable.is_up:
                    earlier = _shown(cable.ends[end == cable.ends[0]])
                    why = f"this cables {_shown(end)} to {_shown(other)}, but {cable.location} cables it to {earlier}"
                    raise TopologyError(f"{location}: {why}")
                for freed in cable.ends:
                    del self._cables[freed]
        if cable := self._cables.get(near):
            cable.mode, cable.is_up = cable.mode if mode == cable.mode else _slower(cable.mode, mode), True
        else:
            self._cables[near] = self._cables[far] = _Cable((near, far), mode, location)
            _require_ports(len(self._cables), location)

    def set_plugged(self, node_id: str, port: int | None, plugged: bool, location: str) -> None:
        record = self._find((node_id, 1 if port is None else port), location)
        for number in range(1, record.ports + 1) if port is None else [port]:
            if cable := self._cables.get((node_id, number)):
                cable.is_up = plugged

    def set_guid(self, node_id: str, port: int | None, guid: int, location: str) -> None:
        record = self._find((node_id, port or 1), location)
        if port and record.kind != "switch":
            record.port_guids[port] = guid
        elif guid + record.ports >> 64:
            raise TopologyError(f"{location}: its ports' GUIDs would not fit in 64 bits")
        else:
            record.identity = record.identity._replace(guid=guid)

    def set_lid(self, end: End, lid: int, lmc: int | None, location: str) -> None:
        record = self._find((end[0], end[1] or 1), location)
        port = 0 if record.kind == "switch" else end[1] or 1
        record.lids[port] = lid, record.lids.get(port, (0, 0))[1] if lmc is None else lmc

    def _find(self, end: End, location: str) -> NodeEntry:
        if (record := self.records.get(end[0])) is None:
            near = [name for name in self.records if name.lower() == end[0].lower().strip()]
            hint = f'Did you mean "{near[0]}"?' if near else "Is the name misspelt, or the file cut short?"
            raise TopologyError(f'{location}: "{end[0]}" is not described by any node line. {hint}')
        if not 1 <= end[1] <= record.ports:
            why = f'"{end[0]}" has ports 1 to {record.ports} ({record.location}), so it has no port {end[1]}'
            raise TopologyError(f"{location}: {why}")
        return record

    def plan(self) -> Topology:
        cables = list(dict.fromkeys(self._cables.values()))
        for cable in cables:
            for end in cable.ends:
                self._find(end, cable.location)
        self._check_guids()
        names = self._names()
        # Hosts stay in the file's order, and a host's devices go in the order of their labels.
        ranks = {name: rank for rank, name in enumerate(dict.fromkeys(name for name, _ in names.values()))}
        records = sorted(names, key=lambda record: (ranks[names[record][0]], _in_natural_order(names[record][1])))
        indexes = {record.id: index for index, record in enumerate(records)}
        plans = []
        for cable in cables:
            (node, port), (peer, peer_port) = cable.ends
            plans.append(CablePlan(indexes[node], port, indexes[peer], peer_port, *cable.mode, cable.is_up))
        return Topology([_node_plan(record, *names[record]) for record in records], plans)

    def _check_guids(self) -> None:
        nodes: dict[int, NodeEntry] = {}
        ports: dict[int, tuple[NodeEntry, int]] = {}
        for record in self.records.values():
            guid = record.identity.guid
            clash = nodes.setdefault(guid, record) if guid else record
            if clash is not record:
                raise TopologyError(f"{record.location}: the node GUID {guid:#018x} is also that of {clash.location}")
            for number, guid in record.port_guids.items():
                if (first := ports.setdefault(guid, (record, number))) != (record, number):
                    why = (
                        f"the GUID {guid:#018x} of port {number} is also that of port {first[1]} of {first[0].location}"
                    )
                    raise TopologyError(f"{record.location}: {why}")

    def _names(self) -> dict[NodeEntry, tuple[str, str]]:
        """Each node's name and label. Where descriptions do not tell two nodes apart, their ids are their names."""
        preferred = {record: _preferred_name(record) for record in self.records.values()}
        repeats = Counter(preferred.values())
        switches = {name for record, (name, _) in preferred.items() if record.kind == "switch"}
        hosts = {name for record, (name, _) in preferred.items() if record.kind != "switch"}
        unclear = {name[0] for name, count in repeats.items() if count > 1} | (switches & hosts)
        return {
            record: (record.id, "")
            if name in unclear or (name != record.id and name in self.records)
            else (name, label)
            for record, (name, label) in preferred.items()
        }


def _preferred_name(record: NodeEntry) -> tuple[str, str]:
    if record.kind == "switch":
        return record.description, ""
    found = _HOST_AND_DEVICE.fullmatch(record.description)
    return (found[1], (found[2] or "").upper() or found[3] or "") if found else (record.id, "")


def _node_plan(record: NodeEntry, name: str, label: str) -> NodePlan:
    identity = record.identity._replace(
        description=record.description, port_guids=record.port_guids, is_router=record.kind == "rt"
    )
    device_name = label if label and not label.startswith("HCA-") else None
    return NodePlan(name, record.kind == "switch", record.ports, device_name, identity, record.lids)
