"""The seam between the scheduler and whatever keeps a parked task's stack."""

from collections.abc import Callable

import greenlet


class Stack:
    """A greenlet. With no body it stands for the main flow, to which a body that returns hands control."""

    def __init__(self, body: Callable[[], None] | None = None) -> None:
        self._body = body
        self._greenlet: greenlet.greenlet | None = None

    def switch_to(self, other: "Stack", main: "Stack") -> None:
        """Suspend the caller, which runs on this stack, and resume or start `other`."""
        if self is main:
            self._greenlet = greenlet.getcurrent()
        if other._greenlet is None:
            other._greenlet = greenlet.greenlet(other._body, main._greenlet)
        other._greenlet.switch()
