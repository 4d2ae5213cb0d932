"""Which column a node has, and which track a QP, a port or a pool."""

import re
from collections.abc import Sequence

from ...trace import events
from .chart import NO_COLUMN, SM_COLUMN, Chart, Track

_QP_IN_TEXT = re.compile(r"(?:([A-Z][A-Z_]+) )?QP (0x[0-9a-f]+)")
_SA_CLASS, _RESPONSE = 3, 0x80
_DATAGRAMS = ("UD", "SMI", "GSI")
_ONLY_ON_HOSTS = (events.VerbCall, events.PoolChange, events.Posted, events.AsyncEventRaised)


def _switches(trace: Sequence[events.TraceEvent]) -> set[str]:
    """If the trace began after the ports came up, only the SA's answers give its switch away."""
    certain = {event.host for event in trace if isinstance(event, events.PortStateChange) and event.on_switch}
    mads = (event for event in trace if isinstance(event, events.MadSent))
    answering = {mad.host for mad in mads if mad.mgmt_class == _SA_CLASS and mad.method & _RESPONSE}
    return certain | (answering - {event.host for event in trace if isinstance(event, _ONLY_ON_HOSTS)})


def _connection(packet: events.PacketEvent) -> tuple[str, int, int]:
    return packet.source, packet.src_qp, packet.dest_qp


class Columns:
    """A node is a switch, a host, or "host/device" from the moment that a host has several."""

    def __init__(self, chart: Chart, trace: Sequence[events.TraceEvent]) -> None:
        self._chart = chart
        self._nodes = {event.host for event in trace}
        self._columns = dict.fromkeys(_switches(trace), SM_COLUMN) | {"": NO_COLUMN}
        self._tracks: dict[tuple[str, str], Track] = {}
        self._qps: dict[tuple[str, int], Track] = {}
        self._owners = {event.slid: event.source for event in trace if isinstance(event, events.PacketSent)}
        arrivals = [event for event in trace if isinstance(event, events.PacketDelivered)]
        self._receivers = {event.id: event.host for event in arrivals}
        self._peers = {_connection(event): event.host for event in arrivals if event.transport not in _DATAGRAMS}

    def column(self, node: str) -> int:
        if node not in self._columns:
            host = node.rpartition("/")[0]
            if host and host in self._nodes:
                self._columns[node] = self.column(host)
            else:
                self._columns[node] = len(self._chart.columns)
                self._chart.columns.append(node)
        return self._columns[node]

    def give_lid(self, node: str, lid: int) -> None:
        self._owners[lid] = node

    def target(self, packet: events.PacketEvent) -> str:
        """Where a packet arrived, or would have. RoCE has no LIDs, so there its connection must tell."""
        if packet.id and packet.id in self._receivers:
            return self._receivers[packet.id]
        return self._owners.get(packet.dlid, "") if packet.dlid else self._peers.get(_connection(packet), "")

    def _new(self, kind: str, node: str, name: str) -> Track:
        column = SM_COLUMN if kind == "sm" else self.column(node)
        track = Track(len(self._chart.tracks), kind, column, name)
        if node and node != self._chart.columns[column]:
            track.name += f" of {node.rpartition('/')[2]}"
        self._chart.tracks.append(track)
        return track

    def track(self, kind: str, node: str, name: str) -> Track:
        if (node, name) not in self._tracks:
            self._tracks[node, name] = self._new(kind, node, name)
        return self._tracks[node, name]

    def qp(self, node: str, number: int, transport: str | None = None, *, is_new: bool = False) -> Track:
        if is_new or (node, number) not in self._qps:
            self._qps[node, number] = self._new("qp", node, f"QP {number:#x}")
            transport = transport or {0: "SMI", 1: "GSI"}.get(number)
        track = self._qps[node, number]
        track.diagram = track.diagram or transport or ""
        return track

    def qp_named(self, node: str, text: object, *, is_new: bool = False) -> Track | None:
        """The first QP that a verb's target or result, or an explanation, speaks of."""
        match = _QP_IN_TEXT.search(text) if isinstance(text, str) else None
        return self.qp(node, int(match[2], 16), match[1], is_new=is_new) if match else None
