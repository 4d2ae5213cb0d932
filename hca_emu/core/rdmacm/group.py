"""An id's membership of one multicast group."""

import contextlib
from typing import TYPE_CHECKING, Any

from ...errors import Refusal
from ...verbs import MULTICAST_QPN, QueuePair
from ..sa import MCMemberRecord, Membership
from .events import CMEventType
from .roce import OwnMembership

if TYPE_CHECKING:
    from .id import CMID


class IDMembership:
    membership: Membership | OwnMembership

    def __init__(self, cm_id: "CMID", context: object, *, attaches: bool) -> None:
        self._id, self._context, self._attaches = cm_id, context, attaches
        self._attached: tuple[QueuePair, MCMemberRecord] | None = None

    def changed(self, membership: Membership | OwnMembership) -> None:
        cm_id, record, error = self._id, membership.record, membership.error
        details: dict[str, Any] = {"context": self._context, "origin": self}
        if record is not None and cm_id.port is not None:
            try:
                av = record.av(cm_id.port)
                if self._attaches and cm_id.managed_qp():
                    cm_id.qp.attach_mcast(record.mgid, record.mlid)
                    self._attached = cm_id.qp, record
            except Refusal as refusal:
                error = refusal
        if error is not None:
            cm_id.report_error(CMEventType.MULTICAST_ERROR, error, **details)
        elif record is not None and cm_id.port is not None:
            cm_id.report(CMEventType.MULTICAST_JOIN, av=av, qp_num=MULTICAST_QPN, qkey=record.qkey, **details)

    def leave(self) -> None:
        if self._attached is not None and not self._attached[0].closed:
            qp, record = self._attached
            with contextlib.suppress(Refusal):  # the user may have detached it
                qp.detach_mcast(record.mgid, record.mlid)
        self.membership.leave()
        if not self._id.closed:
            self._id.channel.withdraw(self._id, origin=self)
