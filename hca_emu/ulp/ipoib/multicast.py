"""Multicast groups. The broadcast group is joined first: it gives the Q_Key and the MTU, and turns the carrier on."""

import contextlib
import errno
from ipaddress import IPv6Address
from typing import TYPE_CHECKING

from ... import EventType, PortState, Refusal, sa
from ..kernel import return_code
from ..module import DelayedWork
from .route import Route

if TYPE_CHECKING:
    from .interface import Interface

_MAX_BACKOFF = 16
_MAX_LOGGED_FAILURES = 20
_INHERITED = ("qkey", "mtu", "traffic_class", "rate", "sl", "flow_label", "hop_limit")


class IPoIBGroup(Route):
    """With no listeners it is joined only to send, and only when there is something to send."""

    def __init__(self, interface: "Interface", mgid: bytes) -> None:
        super().__init__(interface, mgid)
        self.listeners = 0
        self.record: sa.MCMemberRecord | None = None
        self._membership: sa.Membership | None = None
        self._attached = False
        self._retry: DelayedWork | None = None
        self._backoff, self._log_count = 1, 0

    def refresh(self) -> None:
        """Join, unless that is under way or must wait."""
        interface, broadcast = self.interface, self.interface.broadcast
        if self._membership or self._retry or not interface.is_running or interface.port.state is not PortState.ACTIVE:
            return
        asked = sa.MCMemberRecord(mgid=self.gid, pkey=interface.pkey, join_state=sa.JoinState.FULL_MEMBER)
        if self is not broadcast:
            if broadcast.record is None:
                return
            if self.listeners:  # enough to create the group
                inherited = {name: getattr(broadcast.record, name) for name in _INHERITED}
                asked = asked.replace(mtu_selector=sa.Selector.EXACTLY, rate_selector=sa.Selector.EXACTLY, **inherited)
        try:
            self._membership = interface.host.sa.join(
                asked, interface.work.deferred(self._changed), port=interface.port
            )
        except Refusal as refusal:
            self._fail(refusal)

    def _changed(self, membership: sa.Membership) -> None:
        if membership is not self._membership:
            return
        if membership.error is None:
            if membership.record is not None and self.record is None:
                self._finish(membership.record)
        elif membership.error.errno != errno.ENETRESET:
            self._fail(membership.error)
        elif EventType.CLIENT_REREGISTER in self.interface.behaviour.flushes:
            self.rejoin()

    def _finish(self, record: sa.MCMemberRecord) -> None:
        interface = self.interface
        assert interface.qp is not None
        self.record = record
        try:
            if self.listeners:
                interface.qp.attach_mcast(self.gid, record.mlid)
                self._attached = True
            self.ah = interface.pd.create_ah(record.av(interface.port))
            if self is interface.broadcast:
                interface.broadcast_joined(record)
        except Refusal as refusal:
            self._fail(refusal)
            return
        self._backoff, self.error = 1, None
        self.send_waiting()

    def _fail(self, error: OSError) -> None:
        self.error = error
        self._leave()
        self.waiting.drop()
        if self.listeners and not self.interface.device.failed:
            self._log_count += 1
            if self._log_count <= _MAX_LOGGED_FAILURES:
                mgid = IPv6Address(self.gid).exploded
                self.interface.log(f"multicast join failed for {mgid}, status {return_code(error)}")
            self._backoff = min(2 * self._backoff, _MAX_BACKOFF)
            self._retry = self.interface.work.later(self._backoff, self.rejoin, background=True)

    def rejoin(self) -> None:
        self._leave()
        if self.listeners:
            self.refresh()

    def _leave(self) -> None:
        if self._retry is not None:
            self._retry.cancel()
        if self._attached and self.record and (qp := self.interface.qp) and not qp.closed:
            with contextlib.suppress(Refusal):
                qp.detach_mcast(self.gid, self.record.mlid)
        if self._membership is not None:
            self._membership.leave()
        self.drop_handle()
        self._membership = self._retry = self.record = None
        self._attached = False

    def close(self) -> None:
        """It can be joined again."""
        self._leave()
        self.waiting.drop()
        self._backoff = 1
