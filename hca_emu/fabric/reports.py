"""Pass the engine's reports to the objects they concern, and tell the scheduler what the hardware is waiting for."""

import functools
import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from .._engine import Cause, Engine
from .._engine.enums import PORT_EVENTS, EventType, PortState, ReportKind
from ..device import Device
from ..errors import PostError, explain_completion, refusal_from
from ..verbs import BaseQP, CompletionQueue, Resource
from ..verbs.xrc import XRCTarget

if TYPE_CHECKING:
    from .fabric import Fabric

# The frequent kinds are plain ints, which are quicker to look up and to compare.
_CQ_READY, _CHANNEL, _PORT_STATE = map(int, (ReportKind.CQ_READY, ReportKind.CHANNEL, ReportKind.PORT_STATE))
_FAILURES = {ReportKind.SEND_FAILED: "send", ReportKind.RECV_FAILED: "receive"}
_INIT = PortState.INIT
_EVENTS = {int(event): event for event in EventType}
_MAX_HINTS = 8


class ReportDispatcher:
    def __init__(self, fabric: "Fabric", engine: Engine) -> None:
        self._fabric = fabric
        self._engine = engine
        self._backlogs: dict[BaseQP, tuple[int, int, bool]] = {}

    @functools.cached_property
    def _objects(self) -> dict[int, Resource | XRCTarget]:
        return self._fabric.registry.objects

    def dispatch(self, report: Any) -> None:
        kind = report.kind
        if kind == _CQ_READY:
            if isinstance(cq := self._objects.get(report.cookie), CompletionQueue):
                cq.wake()
        elif kind == _CHANNEL:
            if channel := self._fabric.registry.channels.get(report.object & 0xFFFF):
                channel.arrived.notify_all()
        elif kind == _PORT_STATE:
            if port := self._fabric.nodes[report.node].ports.get(report.object):
                port.wake_waiters()
                if report.code <= _INIT or self._engine.is_ethernet:
                    self._fabric.network.link_changed(port)
        elif ReportKind.HELD <= kind <= ReportKind.TRIPPED:
            self._fabric.faults.rules[report.cookie].take_report(report)
        elif kind == ReportKind.FINDING:
            self._fabric.auditor.take_report(report, self._objects.get(report.cookie))
        elif kind == ReportKind.TRACE:
            self._fabric.trace.read_soon()
        elif kind == ReportKind.EVENT:
            self._raise_event(report)
        else:
            self._fabric.explain(lambda: self._explanation(report))

    def _raise_event(self, report: Any) -> None:
        event, node = _EVENTS[report.code], self._fabric.nodes[report.node]
        if event not in PORT_EVENTS:
            if element := self._objects.get(report.cookie):
                element.raise_event(event, Cause.read(report.cause))
        elif isinstance(node, Device) and not node.failed:
            node.raise_port_event(event, node.ports[report.object])

    def _explanation(self, report: Any) -> str:
        engine, cause = self._engine, Cause.read(report.cause)
        unnamed = f"{'SRQ' if report.kind == ReportKind.SRQ_REFUSED else 'QP'} {report.object:#x}"
        queue = f"{self._objects.get(report.cookie, unnamed)} at {engine.node_names[report.node]}"
        if report.kind in _FAILURES:
            return explain_completion(engine, f"{_FAILURES[report.kind]} {report.wr_id} on {queue}", report.code, cause)
        noun = "send" if report.kind == ReportKind.SEND_REFUSED else "receive"
        return str(refusal_from(PostError, engine, f"post a {noun} to {queue}", report.code, cause))

    def _qps(self) -> Iterator[BaseQP]:
        return (qp for qp in self._objects.values() if isinstance(qp, BaseQP) and not qp.device.failed)

    def only_retrying(self, afresh: bool) -> bool:
        """True once every busy QP has had further RNR NAKs, which it retries for ever, and has finished nothing."""
        now = {qp: backlog for qp in self._qps() if (backlog := qp.backlog())}
        before = self._backlogs
        if afresh or now.keys() != before.keys() or any(now[qp][0] != before[qp][0] for qp in now):
            self._backlogs = now
            return False
        return bool(now) and all(endless and naks > before[qp][1] + 1 for qp, (_, naks, endless) in now.items())

    def hints(self) -> list[str]:
        fabric = self._fabric
        no_sm = "" if fabric.network.on_its_way else ", and no SM is running"
        ports = (
            f"Port {port.number} of {device} is {port.state}{no_sm}."
            for host in fabric.hosts.values()
            for device in host.devices
            for port in device.ports.values()
            if port.link is not None and port.state is not PortState.ACTIVE
        )
        troubles = filter(None, (qp.trouble() for qp in self._qps()))
        return list(itertools.islice(itertools.chain(troubles, ports), _MAX_HINTS))
