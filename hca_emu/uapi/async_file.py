"""A context's async_fd: a socket that holds one byte while events are queued. The shim peeks at it, then asks."""

import contextlib
import socket
from collections import Counter

from ..device import Port
from ..verbs import AsyncEvent, Context, Resource


class EventFile:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._ours, self._theirs = socket.socketpair()
        self._tokens = 0
        self._addresses: dict[object, int] = {}  # of the program's struct for each QP, CQ and SRQ
        self._reported: Counter[object] = Counter()
        context.on_purge = lambda count: self._drop_spare_tokens()

    def fileno(self) -> int:
        return self._theirs.fileno()

    def enrol(self, resource: Resource, address: int) -> None:
        self._addresses[resource] = address

    def retire(self, resource: Resource) -> int:
        """Returns how many of its events the program was given, and so must acknowledge."""
        self._addresses.pop(resource, None)
        return self._reported.pop(resource, 0)

    def announce(self) -> None:
        """Each event brings a fresh byte, for those who wait edge-triggered."""
        with contextlib.suppress(BrokenPipeError):
            self._tokens += self._ours.send(b"!", socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
        self._drop_spare_tokens()

    def hang_up(self) -> None:
        self._ours.shutdown(socket.SHUT_WR)

    def take(self) -> AsyncEvent | None:
        if not self._context.events:
            return None
        event = self._context.events.popleft()
        self._drop_spare_tokens()
        if isinstance(element := event.element, Resource):
            self._reported[element] += 1
            element.registry.auditor.events_owed[element] += 1
        return event

    def element_of(self, event: AsyncEvent) -> int:
        """Its port number, or the address of its object."""
        return event.element.number if isinstance(event.element, Port) else self._addresses.get(event.element, 0)

    def _drop_spare_tokens(self) -> None:
        while self._tokens > bool(self._context.events):
            self._tokens -= 1
            with contextlib.suppress(BlockingIOError):
                self._theirs.recv(1, socket.MSG_DONTWAIT)

    def close(self) -> None:
        self._ours.close()
        self._theirs.close()
