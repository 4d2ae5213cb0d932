"""Shared receive queues."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from .._engine import Cause
from .._engine.enums import EventType
from .._engine.raw import ffi, lib
from ..device import take_queue_memory
from ..device.node import require_room
from ..device.sizing import shared_ring
from ..errors import check_range
from .calls import verb
from .cq import CompletionQueue
from .qp_state import BaseQP, enter_error
from .requests import Memory, RecvWR, post_receives
from .resource import Resource
from .xrc import XRCDomain

if TYPE_CHECKING:
    from .pd import ProtectionDomain


class SharedReceiveQueue(Resource):
    """A queue of receives that several QPs draw on, made by `ProtectionDomain.create_srq`.

    Attributes:
        number: What an XRC sender passes as `srq_num`.
        max_wr: How many receives it holds, which may be more than was asked for.
    """

    closing_verb = "destroy_srq"

    def __init__(
        self, pd: "ProtectionDomain", max_wr: int, max_sge: int, xrcd: XRCDomain | None, cq: CompletionQueue | None
    ) -> None:
        super().__init__(pd.context)
        what, device, profile = "create an SRQ", self.device, self.device.profile
        pd.require_open(what)
        device.require_feature(what, "max_srq")
        self.pd, self.xrcd, self.cq = pd, xrcd, cq
        domain = completions = 0
        if xrcd is not None or cq is not None:
            domain = self.sibling(what, "xrcd", xrcd, XRCDomain).number
            completions = self.sibling(what, "cq", cq, CompletionQueue).ref
        max_wr = check_range(what, "max_wr", max_wr, 1, profile.max_srq_wr, "max_srq_wr")
        self.max_sge = max(check_range(what, "max_sge", max_sge, 0, profile.max_srq_sge, "max_srq_sge"), 1)
        ring = shared_ring(profile, max_wr, self.max_sge)
        self.max_wr = ring.depth
        with self._begin(what) as lease:
            take_queue_memory(device, lease, "srq", [ring])
            for used in filter(None, (pd, xrcd, cq)):
                used.require_open(what)  # other tasks may have run during reclaim
            self.number = lease.take(device.pools.srq)
            space = self.context.process.space
            fields = (self.number, pd.number, space, self.max_wr, self.max_sge, domain, completions, self.handle)
            attributes = ffi.new("struct hca_srq_attr *", fields)
            self.ref = require_room(lib.hca_srq_create(self.engine.actor, device.ref, attributes), what)
        self._publish(pd, xrcd, cq)
        self.registry.auditor.created(self)

    def __str__(self) -> str:
        return f"SRQ {self.number:#x}"

    def _summary(self) -> str:
        return f", {self.available} of {self.max_wr} receives posted"

    def slots_on(self, cq: Resource) -> int:
        return self.max_wr

    @property
    def available(self) -> int:
        """How many receives are posted and not yet taken by a message."""
        self.require_open("query an SRQ")
        return int(lib.hca_srq_available(self.engine.actor, self.ref))

    @property
    def limit(self) -> int:
        """The limit that `arm` set. It is 0 when the SRQ is not armed."""
        self.require_open("query an SRQ")
        return int(lib.hca_srq_limit(self.engine.actor, self.ref))

    @verb("modify_srq")
    def arm(self, limit: int) -> None:
        """Ask for one SRQ_LIMIT_REACHED event, when fewer than `limit` receives are left."""
        what = f"set the limit of {self}"
        self.require_open(what)
        lib.hca_srq_set_limit(self.engine.actor, self.ref, check_range(what, "limit", limit, 0, self.max_wr))

    def post_recv(self, into: Memory = None, *, wr_id: int = 0) -> None:
        """Post a receive. The device owns `into` until the receive completes.

        Raises:
            PostError: The queue is full, or there are more than `max_sge` pieces.
        """
        self.post_recvs([RecvWR(into, wr_id)])

    @verb("post_srq_recv")
    def post_recvs(self, wrs: Iterable[RecvWR]) -> None:
        """Post a list of `RecvWR` in one call. The device owns each buffer until its receive completes.

        Raises:
            PostError: A request was refused. Those before the error's `index` stay posted.
        """
        post_receives(self, wrs, lib.hca_post_srq_recv)

    def fail(self) -> None:
        """Inject a catastrophic error: the SRQ gets SRQ_ERR, and the QPs that use it go to ERR."""
        self.require_open(f"fail {self}")
        cause = Cause(lib.HCA_WHY_SRQ_FAILED, node=self.device.id, a=self.number)
        self.raise_event(EventType.SRQ_ERR, cause)
        for qp in self.users:
            if isinstance(qp, BaseQP):
                enter_error(qp, cause, raise_fatal=True)
        self.context.scheduler.take_reports()

    def _destroy(self) -> None:
        lib.hca_srq_destroy(self.engine.actor, self._hand_over())
