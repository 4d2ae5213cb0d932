"""Audits of addresses and connections."""

from collections.abc import Hashable
from typing import Any

from .._engine import SUPERVISOR_SPACE
from .._engine.enums import MASK_BITS, MTU, QPState, QPType
from ..device import Device, Port
from ..trace.callers import Site
from ..verbs import BaseQP, Context, Resource, contexts_of
from .report import Findings

_PSN_MASK = 0xFF_FFFF
_CONNECTED = (QPType.RC, QPType.UC, QPType.XRC_SEND, QPType.XRC_RECV)
_STOPPED = QPState.RESET, QPState.ERR


class _ConnectedQP:
    """One QP's side of a connection, from RTR until it is reset."""

    def __init__(self, qp: BaseQP, attributes: Any, site: Site) -> None:
        av, info = attributes.av, qp.device.ports[attributes.av.port_num].raw_info
        lid = info.settings.lid | av.src_path_bits & (1 << info.settings.lmc) - 1
        self.key = (lid, qp.qp_num), (av.dlid, attributes.dest_qp_num)  # its own address, and its peer's
        self.qp, self.receiving_site = qp, site
        self.mtu, self.rq_psn, self.depth = attributes.path_mtu, attributes.rq_psn, attributes.max_dest_rd_atomic
        self.sending: tuple[int, int, Site] | None = None  # sq_psn and max_rd_atomic, from RTS
        self.peer: _ConnectedQP | None = None

    def __str__(self) -> str:
        return f"{self.qp} at {self.qp.device}"


def _reader(context: Context) -> Hashable:
    """Who keeps a LID that was read through this context: a program, or the Python code of a host."""
    return context.device.host if context.process.space == SUPERVISOR_SPACE else context.process.space


class PathAudit:
    """Finds LIDs that are unassigned or stale, and QPs whose attributes disagree with those of their peers."""

    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._early_reads: dict[Hashable, dict[Port, Site]] = {}  # of LID 0, by reader, the latest last
        self._lids: dict[Port, int] = {}
        self._former_lids: dict[int, Port] = {}
        self._connected: dict[BaseQP, _ConnectedQP] = {}
        self._unpaired: dict[object, _ConnectedQP] = {}  # by key

    # LIDs

    def read_lid_zero(self, port: Port, context: Context | None = None) -> None:
        """Remember that code read a port's LID before the SM had set it."""
        if isinstance(port.node, Device) and port.netdev is None:
            reads = self._early_reads.setdefault(_reader(context) if context else port.node.host, {})
            reads.pop(port, None)
            reads[port] = self._findings.callers.here()

    def lid_changed(self, port: Port) -> None:
        """Remember a port's former LID, to recognise later sends to it."""
        settings, old = port.raw_info.settings, self._lids.get(port)
        if old:
            self._former_lids[old] = port
        self._lids[port] = settings.lid
        for lid in range(settings.lid, settings.lid + (1 << settings.lmc)):
            self._former_lids.pop(lid, None)

    def sent_to_unknown_lid(self, user: Resource, lid: int, dest_qp_num: int, site: Site) -> None:
        """Report a send to a LID that no port has, if that LID is stale or was read too early."""
        if port := self._former_lids.get(lid):
            text = f"{user} at {user.device} uses LID {lid}, which {port} had before it got LID {self._lids[port]}"
            self._findings.add("lid-stale", user.context, site, text)
        elif not lid and user not in self._connected and _reader(user.context) not in self._early_reads:
            # An address handle names no QP, so only now is it known whose LID this was meant to be.
            self._report_early_read(user, self._read_by_peer(dest_qp_num), site)

    def new_path(self, user: Resource, av: Any, dest_qp_num: int | None = None) -> None:
        """Report a QP or an address handle that is given a LID of 0 which was read too early.

        A stale LID is reported only when it is sent to, since correct code may make a path just as the LID changes.
        """
        if av.dlid or not self._early_reads:
            return
        peers = None if dest_qp_num is None else self._read_by_peer(dest_qp_num)
        own = next(reversed(self._early_reads.get(_reader(user.context), {}).items()), None)
        self._report_early_read(user, peers or own, self._findings.callers.here())

    def _read_by_peer(self, dest_qp_num: int) -> tuple[Port, Site] | None:
        """Find an early read by the owner of the addressed QP, who may have passed on both LID and QP number."""
        for reader, reads in reversed(self._early_reads.items()):
            for port, site in reads.items():
                contexts = contexts_of(port.node) if isinstance(port.node, Device) else []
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
        """Compare a QP's new path MTU, PSNs and read depth with its peer's, once both are known."""
        if mask & MASK_BITS["av"]:
            self.new_path(qp, attributes.av, attributes.dest_qp_num if mask & MASK_BITS["dest_qp_num"] else None)
        if qp.type not in _CONNECTED:
            return
        if mask & MASK_BITS["state"] and attributes.state in _STOPPED:
            self.forget(qp)
        elif mask & MASK_BITS["rq_psn"]:
            self._begin(_ConnectedQP(qp, attributes, self._findings.callers.here()))
        elif mask & MASK_BITS["sq_psn"] and (side := self._connected.get(qp)):
            reads = attributes.max_rd_atomic if mask & MASK_BITS["max_rd_atomic"] else 0
            side.sending = attributes.sq_psn, reads, self._findings.callers.here()
            self._compare_direction(side, side.peer)

    def site_of(self, qp: BaseQP) -> Site:
        """The call site of the modify that last moved a QP to RTR or RTS, if it is connected."""
        if (side := self._connected.get(qp)) is None:
            return None
        return side.sending[2] if side.sending else side.receiving_site

    def forget(self, qp: BaseQP) -> None:
        """Forget the connection of a QP that is reset, in error or destroyed."""
        if (side := self._connected.pop(qp, None)) and self._unpaired.get(side.key) is side:
            del self._unpaired[side.key]

    def _begin(self, side: _ConnectedQP) -> None:
        """Pair a QP with its peer, once only.

        A QP that reconnects is thus not compared with attributes that its peer is about to change.
        """
        self._connected[side.qp] = self._unpaired[side.key] = side
        peer = self._unpaired.pop(side.key[::-1], None)
        if peer is None:
            return
        self._unpaired.pop(side.key, None)
        side.peer, peer.peer = peer, side
        if side.mtu != peer.mtu:
            text = f"{side} has a path MTU of {MTU(side.mtu).bytes}, and its peer {peer} has {MTU(peer.mtu).bytes}{{}}"
            self._findings.add("mtu-mismatch", side.qp.context, side.receiving_site, text, peer.receiving_site)
        self._compare_direction(peer, side)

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
