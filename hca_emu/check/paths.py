"""Audits of addresses and connections."""

from collections.abc import Hashable
from typing import Any, NamedTuple

from .._engine import SUPERVISOR_SPACE
from .._engine.enums import MASK_BITS, MTU, QPState, QPType
from ..device import Device, Port
from ..trace.callers import Site
from ..verbs import BaseQP, Context, Resource
from .report import Findings

_PSN_MASK = 0xFF_FFFF
_CONNECTED = (QPType.RC, QPType.UC, QPType.XRC_SEND, QPType.XRC_RECV)

_STOPPED = QPState.RESET, QPState.ERR


class _AddressUse(NamedTuple):
    lid: int
    qp_num: int


class _ConnectedQP:
    """One QP's side of a connection, from RTR until it is reset."""

    def __init__(self, qp: BaseQP, attributes: Any, site: Site) -> None:
        av, info = attributes.av, qp.device.ports[attributes.av.port_num].raw_info
        own = _AddressUse(info.settings.lid | av.src_path_bits & (1 << info.settings.lmc) - 1, qp.qp_num)
        self.key = own, _AddressUse(av.dlid, attributes.dest_qp_num)
        self.qp, self.receiving_site = qp, site
        self.mtu, self.rq_psn, self.depth = attributes.path_mtu, attributes.rq_psn, attributes.max_dest_rd_atomic
        self.sending: tuple[int, int, Site] | None = None  # sq_psn and max_rd_atomic, from RTS
        self.peer: _ConnectedQP | None = None

    def __str__(self) -> str:
        return f"{self.qp} at {self.qp.device}"


def _reader(context: Context) -> Hashable:
    """Whose variables a LID is kept in: a program's, or those of a host's Python code."""
    return context.device.host if context.process.space == SUPERVISOR_SPACE else context.process.space


class PathAudit:
    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._early_reads: dict[Hashable, dict[Port, Site]] = {}  # of LID 0, by reader, the latest last
        self._lids: dict[Port, int] = {}
        self._former_lids: dict[int, Port] = {}
        self._ends: dict[BaseQP, _ConnectedQP] = {}
        self._unpaired: dict[tuple[_AddressUse, _AddressUse], _ConnectedQP] = {}

    # LIDs

    def read_lid_zero(self, port: Port, context: Context | None = None) -> None:
        if isinstance(port.node, Device) and port.netdev is None:
            reads = self._early_reads.setdefault(_reader(context) if context else port.node.host, {})
            reads.pop(port, None)
            reads[port] = self._findings.callers.here()

    def lid_changed(self, port: Port) -> None:
        settings, old = port.raw_info.settings, self._lids.get(port)
        if old:
            self._former_lids[old] = port
        self._lids[port] = settings.lid
        for lid in range(settings.lid, settings.lid + (1 << settings.lmc)):
            self._former_lids.pop(lid, None)

    def sent_to_unknown_lid(self, user: Resource, lid: int, dest_qp_num: int, site: Site) -> None:
        if port := self._former_lids.get(lid):
            text = f"{user} at {user.device} uses LID {lid}, which {port} had before it got LID {self._lids[port]}"
            self._findings.add("lid-stale", user.context, site, text)
        elif not lid and user not in self._ends and _reader(user.context) not in self._early_reads:
            # An address handle names no QP, so only now is it known whose LID this was meant to be.
            self._report_early_read(user, self._read_by_peer(dest_qp_num), site)

    def new_path(self, user: Resource, av: Any, dest_qp_num: int | None = None) -> None:
        """A stale LID is no fault until it is sent to: correct code may make a path just as the LID changes."""
        if av.dlid or not self._early_reads:
            return
        peers = None if dest_qp_num is None else self._read_by_peer(dest_qp_num)
        own = next(reversed(self._early_reads.get(_reader(user.context), {}).items()), None)
        self._report_early_read(user, peers or own, self._findings.callers.here())

    def _read_by_peer(self, dest_qp_num: int) -> tuple[Port, Site] | None:
        """Another's read counts only if it has the QP that is addressed, and so may have handed out both numbers."""
        for reader, reads in reversed(self._early_reads.items()):
            for port, site in reads.items():
                contexts = port.node.contexts if isinstance(port.node, Device) else []
                things = (thing for context in contexts if _reader(context) == reader for thing in context.resources)
                if any(isinstance(qp, BaseQP) and qp.qp_num == dest_qp_num for qp in things):
                    return port, site
        return None

    def _report_early_read(self, user: Resource, read: tuple[Port, Site] | None, site: Site) -> None:
        if read is not None:
            text = f"the LID of {read[0]} was read{{}} before the SM had set it, and {user} at {user.device} got that 0"
            self._findings.add("lid-unassigned", user.context, site, text, read[1])

    # Connections

    def modified(self, qp: BaseQP, attributes: Any, mask: int) -> None:
        if mask & MASK_BITS["av"]:
            self.new_path(qp, attributes.av, attributes.dest_qp_num if mask & MASK_BITS["dest_qp_num"] else None)
        if qp.type not in _CONNECTED:
            return
        if mask & MASK_BITS["state"] and attributes.state in _STOPPED:
            self.forget(qp)
        elif mask & MASK_BITS["rq_psn"]:
            self._begin(_ConnectedQP(qp, attributes, self._findings.callers.here()))
        elif mask & MASK_BITS["sq_psn"] and (end := self._ends.get(qp)):
            reads = attributes.max_rd_atomic if mask & MASK_BITS["max_rd_atomic"] else 0
            end.sending = attributes.sq_psn, reads, self._findings.callers.here()
            self._compare_direction(end, end.peer)

    def site_of(self, qp: BaseQP) -> Site:
        if (end := self._ends.get(qp)) is None:
            return None
        return end.sending[2] if end.sending else end.receiving_site

    def forget(self, qp: BaseQP) -> None:
        if (end := self._ends.pop(qp, None)) and self._unpaired.get(end.key) is end:
            del self._unpaired[end.key]

    def _begin(self, end: _ConnectedQP) -> None:
        """An end pairs only once. So one that reconnects is not held against what its peer is about to change."""
        self._ends[end.qp] = self._unpaired[end.key] = end
        peer = self._unpaired.pop(end.key[::-1], None)
        if peer is None:
            return
        self._unpaired.pop(end.key, None)
        end.peer, peer.peer = peer, end
        if end.mtu != peer.mtu:
            text = f"{end} has a path MTU of {MTU(end.mtu).bytes}, and its peer {peer} has {MTU(peer.mtu).bytes}{{}}"
            self._findings.add("mtu-mismatch", end.qp.context, end.receiving_site, text, peer.receiving_site)
        self._compare_direction(peer, end)

    def _compare_direction(self, sender: _ConnectedQP, receiver: _ConnectedQP | None) -> None:
        if receiver is None or sender.sending is None or sender.qp.type is QPType.XRC_RECV:
            return
        psn, reads, site = sender.sending
        context, theirs = sender.qp.context, receiver.receiving_site
        if (psn ^ receiver.rq_psn) & _PSN_MASK:
            text = f"{sender} has sq_psn {psn}, and its peer {receiver} has rq_psn {receiver.rq_psn}{{}}"
            self._findings.add("psn-mismatch", context, site, text, theirs)
        if reads > max(receiver.depth, receiver.qp.device.profile.zero_depth_is_one):
            depth = receiver.depth
            text = f"{sender} has max_rd_atomic {reads}, and its peer {receiver} has max_dest_rd_atomic {depth}{{}}"
            self._findings.add("read-depth-mismatch", context, site, text, theirs)
