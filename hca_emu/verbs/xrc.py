"""XRC domains, and the receiving QPs that the processes of a domain share."""

import errno
from collections.abc import Hashable
from typing import TYPE_CHECKING

from .._engine import SUPERVISOR_SPACE, Cause
from .._engine.enums import EventType, QPType
from ..device import Lease
from ..errors import Refusal
from .calls import verb
from .qp_state import BaseQP, create_in_engine
from .resource import Resource

if TYPE_CHECKING:
    from .context import Context


class _Domain:
    def __init__(self, context: "Context", what: str) -> None:
        self.lease = Lease(context.process, what)
        self.number = self.lease.take(context.device.pools.xrcd)
        self.openers = 0
        self.targets: dict[int, XRCTarget] = {}


class XRCTarget:
    """The engine's QP behind one or more handles. It lives until the last of them is closed."""

    def __init__(self, xrcd: "XRCDomain", what: str) -> None:
        device = xrcd.device
        self.cookie = next(xrcd.registry.handles)
        self.handles: list[XRCReceiveQP] = []
        with Lease(xrcd.context.process, what) as self.lease:
            self.qp_num = self.lease.take(device.pools.qp)
            fields = {"type": QPType.XRC_RECV, "number": self.qp_num, "xrcd": xrcd.number, "cookie": self.cookie}
            self.ref = create_in_engine(device, what, fields | {"space": SUPERVISOR_SPACE})
        xrcd.registry.objects[self.cookie] = self

    def __str__(self) -> str:
        return f"XRC_RECV QP {self.qp_num:#x}"

    def raise_event(self, event: EventType, cause: Cause) -> None:
        for handle in self.handles:
            handle.raise_event(event, cause)


class XRCDomain(Resource):
    """A group of XRC SRQs and of the QPs that receive into them. `Context.open_xrcd` makes one."""

    closing_verb = "close_xrcd"

    def __init__(self, context: "Context", key: Hashable, create: bool, exclusive: bool) -> None:
        super().__init__(context)
        what, domains = "open an XRC domain", self.device.xrc_domains
        context.require_open(what)
        self.device.require_feature(what, "xrc")
        self._key = self if key is None else key
        if self._key not in domains:
            if not create:
                raise Refusal(what, f"none is open for {key!r}", "ask for it to be created", errno=errno.EAGAIN)
            domains[self._key] = _Domain(context, what)
        elif exclusive:
            raise Refusal(what, f"one is already open for {key!r}", "do not ask for it exclusively")
        self.shared: _Domain = domains[self._key]
        self.shared.openers += 1
        self.number: int = self.shared.number
        self._publish()

    def __str__(self) -> str:
        return f"XRC domain {self.number}"

    @verb()
    def create_qp(self) -> "XRCReceiveQP":
        """Create an XRC_RECV QP, in RESET. It lives until its last handle is closed."""
        what = "create an XRC_RECV QP"
        self.require_open(what)
        target = XRCTarget(self, what)
        self.shared.targets[target.qp_num] = target
        return XRCReceiveQP(self, target)

    @verb()
    def open_qp(self, qp_num: int) -> "XRCReceiveQP":
        """Return another handle on a QP that any opener of this domain created.

        Raises:
            Refusal: The domain has no QP of that number.
        """
        what = f"open XRC_RECV QP {qp_num:#x}"
        self.require_open(what)
        if qp_num not in self.shared.targets:
            raise Refusal(what, f"{self} has no such QP", "create it first, and keep a handle open")
        return XRCReceiveQP(self, self.shared.targets[qp_num])

    def _destroy(self) -> None:
        self.shared.openers -= 1
        if not self.shared.openers:
            self.shared.lease.release()
            del self.device.xrc_domains[self._key]


class XRCReceiveQP(BaseQP):
    """A handle on the receiving end of an XRC connection. It has no queues: each message names an SRQ."""

    def __init__(self, xrcd: XRCDomain, target: XRCTarget) -> None:
        super().__init__(xrcd.context)
        self.type = QPType.XRC_RECV
        self.xrcd = xrcd
        self.qp_num, self.ref = target.qp_num, target.ref
        self._target = target
        target.handles.append(self)
        self._publish(xrcd)

    def _destroy(self) -> None:
        target = self._target
        target.handles.remove(self)
        if not target.handles:
            super()._destroy()
            target.lease.release()
            del self.xrcd.shared.targets[self.qp_num], self.registry.objects[target.cookie]
