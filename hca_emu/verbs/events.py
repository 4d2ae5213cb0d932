"""Asynchronous events."""

from typing import TYPE_CHECKING

from .._engine import Cause
from .._engine.enums import EventType
from ..device import Device, Port
from ..errors import explain_event
from .cq import CompletionQueue
from .resource import Resource

if TYPE_CHECKING:
    from .context import Context


class AsyncEvent:
    """An asynchronous event, from `Context.get_async_event`.

    Attributes:
        type: Its `EventType`.
        element: The port, device, QP, CQ or SRQ concerned.
        time: When it happened, in seconds on the fabric's clock.
    """

    def __init__(self, context: "Context", kind: EventType, element: Port | Device | Resource, cause: Cause) -> None:
        self.type = kind
        self.element = element
        self.time = context.scheduler.now_ns / 1e9
        self._context = context
        self._cause = cause
        self._detail = element.load() if isinstance(element, CompletionQueue) else ""
        self._owed: Resource | None = None

    def __repr__(self) -> str:
        return f"<AsyncEvent {self.type} on {self.element}>"

    def explain(self) -> str:
        """Say what happened and, if it is an error, why."""
        where = f" at {self._context.device}" if isinstance(self.element, Resource) else ""
        return explain_event(self._context.engine, f"{self.type} on {self.element}{where}", self._cause, self._detail)

    def await_ack(self) -> None:
        """:meta private:"""
        if isinstance(self.element, Resource):
            self._owed = self.element
            self._owed.unacknowledged += 1

    def ack(self) -> None:
        """Acknowledge the event, so that its QP, CQ or SRQ can be closed. Acknowledging it again does nothing."""
        if self._owed is not None:
            self._owed.unacknowledged -= 1
            self._owed = None
            self._context.acknowledged.notify_all()
