"""What every verbs object shares: an owner, the objects that it uses, and the rules for closing."""

from typing import TYPE_CHECKING, Self, TypeVar

from .._engine import Cause, ClosedError
from .._engine.enums import EventType
from ..device import BootLease, Lease, Port
from ..errors import BusyError, Refusal, check_type
from .calls import verb

if TYPE_CHECKING:
    from .context import Context

R = TypeVar("R", bound="Resource")


class Resource:
    """What every verbs object shares: a context, the objects that it uses, and the rules for closing.

    Leaving a `with` block closes the object's users first, and waits for nothing. Garbage collection closes nothing in
    a fabric that is still reachable.
    """

    closing_verb: str
    gid_slot: tuple[Port, int] | None = None  # on RoCE, the one that its address keeps taken

    def __init__(self, context: "Context") -> None:
        self.context = context
        self.device = context.device
        self.engine = context.engine
        self.registry = context.registry
        self.handle = next(self.registry.handles)  # unique in the fabric; the engine's cookie
        self.origin: object = self.registry.locate and self.registry.locate()
        self.ref = 0  # the engine's name for it, if it has one
        self.closed = True
        self.users: dict[Resource, None] = {}
        self.unacknowledged = 0
        self._uses: tuple[Resource, ...] = ()
        self._lease: Lease | None = None

    def __repr__(self) -> str:
        return f"<{self} on {self.device}{', closed' if self.closed else self._summary()}>"

    def _summary(self) -> str:
        return ""

    def _facts(self) -> dict[str, object]:
        return {}

    def _repr_html_(self) -> str:
        from ..render.notebook import fact_table

        if self.closed:
            return fact_table(self, {})
        uses, users = (", ".join(map(str, others)) or None for others in (self._uses, self.users))
        return fact_table(self, self._facts() | {"process": self.context.process, "uses": uses, "used by": users})

    def _begin(self, what: str) -> Lease:
        self.context.require_open(what)
        self._lease = (BootLease if self.context.from_boot else Lease)(self.context.process, what)
        return self._lease

    def _publish(self, *uses: "Resource | None") -> None:
        self.closed = False
        self._use(*uses)
        self.context.resources[self] = None
        self.registry.objects[self.handle] = self

    def _use(self, *uses: "Resource | None") -> None:
        for used in self._uses:
            used.users.pop(self, None)
        self._uses = tuple(used for used in uses if used is not None)
        for used in self._uses:
            used.users[self] = None

    def hold(self, other: "Resource | None") -> None:
        """Keep one more object from being closed before this one.

        :meta private:
        """
        if not isinstance(other, Resource | None):
            raise TypeError(f"{self} can hold another verbs object, not {type(other).__name__}")
        self._use(*self._uses, other)

    def closed_error(self, what: str) -> ClosedError:
        """:meta private:"""
        return ClosedError(f"cannot {what}: {'the fabric' if self.engine.closed else self} is closed")

    def require_open(self, what: str) -> None:
        """:meta private:"""
        if self.closed:
            raise self.closed_error(what)
        self.device.require_working(what)

    def sibling(self, what: str, name: str, other: object, kind: type[R]) -> R:
        """Check that the argument `name` is an open object of this one's context.

        :meta private:
        """
        other = check_type(what, name, other, kind)
        other.require_open(what)
        if other.context is not self.context:
            owner = "fabric" if other.engine is not self.engine else f"context, on {other.device}"
            raise Refusal(what, f"{other} belongs to another {owner}", "use objects made from one open() together")
        return other

    def raise_event(self, event: EventType, cause: Cause) -> None:
        """:meta private:"""
        self.context.queue_event(event, self, cause)

    def slots_on(self, cq: "Resource") -> int:
        """How many of its requests could complete on a CQ that it uses.

        :meta private:
        """
        return 0

    def device_failed(self, cause: Cause) -> None:
        """:meta private:"""

    @verb()
    def close(self) -> None:
        """Destroy the object. Closing it again does nothing, and any other use raises `ClosedError`.

        As in libibverbs, this blocks until the object's events are acknowledged. Its unread events are discarded.

        Raises:
            BusyError: Other objects still use it, and the message names them. A QP may also be attached to a multicast
                group.
            DeviceError: The device was removed. The object is freed all the same.
        """
        what = f"close {self}"
        if self.unacknowledged and not self.closed:
            self._require_unused(what)
            waiting = f"{self.unacknowledged} event(s) of {self} to be acknowledged, so that it can be closed"
            self.context.acknowledged.wait_for(lambda: self.closed or not self.unacknowledged, waiting)
        if self.closed:
            return
        self._require_unused(what)
        self.registry.auditor.destroying(self)
        self._destroy_and_forget()
        if self.device.removed:
            raise self.device.failure(f"{what} cleanly, though it is now gone")

    def _require_unused(self, what: str) -> None:
        if self.users:
            names = [str(user) for user, _ in zip(self.users, range(5), strict=False)]
            more = f" and {len(self.users) - len(names)} more" if len(self.users) > len(names) else ""
            raise BusyError(what, f"it is still used by {', '.join(names)}{more}", "close those first")

    def close_with_users(self) -> None:
        """Destroy whatever uses it, newest first, and then it. Waits for no acknowledgement.

        :meta private:
        """
        if not self.closed:
            for user in list(reversed(self.users)):
                user.close_with_users()
            self._destroy_and_forget()

    def _destroy_and_forget(self) -> None:
        self.engine.require_own_thread()
        self.registry.auditor.closing(self)
        ref = self.ref
        try:
            self._destroy()
            self._forget()
        except BaseException:
            if ref and not self.ref:  # Ctrl-C, after the engine let go of it
                self._forget()
            raise

    def _hand_over(self) -> int:
        """The argument for the engine's destroy call. Python takes no interrupt between the two."""
        ref, self.ref = self.ref, 0
        return ref

    def _forget(self) -> None:
        """Safe to repeat."""
        self.closed = True
        # Read the engine's pending reports now, so that the events among them are purged with the object.
        self.context.scheduler.take_reports()
        self._use()
        if self._lease is not None:
            self._lease.release()
        self.context.forget(self)
        self.registry.objects.pop(self.handle, None)
        self.abandon()

    def _destroy(self) -> None:
        """Remove it from the engine. May refuse."""

    def abandon(self) -> None:
        """Let go of Python's side of it. The engine's side is gone, or is about to go with the fabric.

        :meta private:
        """
        self.closed = True
        self.ref = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.registry.auditor.destroying(self)
        self.close_with_users()
