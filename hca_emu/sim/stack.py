"""The seam between the scheduler and whatever keeps a parked task's stack."""

import functools
from collections.abc import Callable
from typing import Any

import greenlet


class Stack:
    """A greenlet. With no body it stands for the main flow, to which a body that returns hands control."""

    def __init__(self, body: Callable[[], None] | None = None) -> None:
        self.body = body
        self._greenlet: Any = None

    @property
    def has_ended(self) -> bool:
        return self._greenlet is not None and self._greenlet.dead

    def switch_to(self, other: "Stack", main: "Stack") -> None:
        """Suspend the caller, which runs on this stack, and resume or start `other`."""
        if self is main:
            self._greenlet = greenlet.getcurrent()
        if other._greenlet is None:
            other = other.enter(main)
        # A greenlet inherits the recursion depth of the one that starts it, so only the main flow starts any.
        if other._greenlet is None and self is not main:
            main._greenlet.switch(other)
            return
        while other:
            if other._greenlet is None:
                other._greenlet = greenlet.greenlet(functools.partial(other._run_greenlet, main), main._greenlet)
            other = other._greenlet.switch()

    def enter(self, main: "Stack") -> "Stack":
        """The greenlet to switch to, so that this stack runs. A thread's runs first, and says whose turn is next."""
        return self

    def _run_greenlet(self, main: "Stack") -> None:
        assert self.body is not None
        try:
            self.body()
        finally:
            self._greenlet.parent = main._greenlet  # which changes if another fabric's task drives this fabric
