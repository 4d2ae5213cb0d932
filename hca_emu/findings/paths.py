"""Audits of addresses and connections."""

from typing import Any, NamedTuple

from .._engine import lib
from .._engine.enums import MTU, QPType
from ..device import Port
from ..trace.callers import Site
from ..verbs import BaseQP, Resource
from .report import Findings

_PSN_MASK = 0xFF_FFFF
_CONNECTED = (QPType.RC, QPType.UC, QPType.XRC_SEND, QPType.XRC_RECV)


class _Address(NamedTuple):
    lid: int
    qp_num: int


class _End:
    """One QP's side of a connection, from RTR until it is reset."""

    def __init__(self, qp: BaseQP, attributes: Any, site: Site) -> None:
        av, info = attributes.av, qp.device.ports[attributes.av.port_num].raw_info
        own = _Address(info.settings.lid | av.src_path_bits & (1 << info.settings.lmc) - 1, qp.qp_num)
        self.key = own, _Address(av.dlid, attributes.dest_qp_num)
        self.qp, self.receiving_site = qp, site
        self.mtu, self.rq_psn, self.depth = attributes.path_mtu, attributes.rq_psn, attributes.max_dest_rd_atomic
        self.sending: tuple[int, int, Site] | None = None  # sq_psn and max_rd_atomic, from RTS
        self.peer: _End | None = None

    def __str__(self) -> str:
        return f"{self.qp} at {self.qp.device}"


class PathAudit:
    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._early_read: tuple[Port, Site] | None = None
        self._lids: dict[Port, int] = {}
        self._former_lids: dict[int, Port] = {}
        self._ends: dict[BaseQP, _End] = {}
        self._unpaired: dict[tuple[_Address, _Address], _End] = {}

    # LIDs

    def read_lid_zero(self, port: Port) -> None:
        self._early_read = port, port.node.engine.callers.here()

    def lid_changed(self, port: Port) -> None:
        settings, old = port.raw_info.settings, self._lids.get(port)
        if old:
            self._former_lids[old] = port
        self._lids[port] = settings.lid
        for lid in range(settings.lid, settings.lid + (1 << settings.lmc)):
            self._former_lids.pop(lid, None)

    def use_lid(self, user: Resource, lid: int, site: Site) -> None:
        if port := self._former_lids.get(lid):
            text = f"{user} at {user.device} uses LID {lid}, which {port} had before it got LID {self._lids[port]}"
            self._findings.add("lid-stale", user.context, site, text)

    def new_path(self, user: Resource, av: Any) -> None:
        """A stale LID is no fault until it is sent to: correct code may make a path just as the LID changes."""
        if not av.dlid and self._early_read:
            port, read_at = self._early_read
            text = f"the LID of {port} was read{{}} before the SM had set it, and {user} at {user.device} got that 0"
            self._findings.add("lid-unassigned", user.context, user.engine.callers.here(), text, read_at)

    # Connections

    def modified(self, qp: BaseQP, attributes: Any, mask: int) -> None:
        if mask & lib.HCA_QP_AV:
            self.new_path(qp, attributes.av)
        if qp.type not in _CONNECTED:
            return
        if mask & lib.HCA_QP_STATE and attributes.state in (lib.HCA_QPS_RESET, lib.HCA_QPS_ERR):
            self.forget(qp)
        elif mask & lib.HCA_QP_RQ_PSN:
            self._begin(_End(qp, attributes, qp.engine.callers.here()))
        elif mask & lib.HCA_QP_SQ_PSN and (end := self._ends.get(qp)):
            reads = attributes.max_rd_atomic if mask & lib.HCA_QP_MAX_QP_RD_ATOMIC else 0
            end.sending = attributes.sq_psn, reads, qp.engine.callers.here()
            self._compare_direction(end, end.peer)

    def site_of(self, qp: BaseQP) -> Site:
        if (end := self._ends.get(qp)) is None:
            return None
        return end.sending[2] if end.sending else end.receiving_site

    def forget(self, qp: BaseQP) -> None:
        if (end := self._ends.pop(qp, None)) and self._unpaired.get(end.key) is end:
            del self._unpaired[end.key]

    def _begin(self, end: _End) -> None:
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

    def _compare_direction(self, sender: _End, receiver: _End | None) -> None:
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
