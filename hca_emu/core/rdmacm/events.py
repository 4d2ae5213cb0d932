"""rdma_cm's events, and the channels that queue them."""

import dataclasses
import enum
import errno
from collections import OrderedDict
from typing import TYPE_CHECKING, Self

from ..._engine import ClosedError
from ...errors import Refusal
from ...host import Process
from ...host.closing import ClosesOnExit
from ...sim import Condition
from ...verbs import AddressVector
from ..cm import ConnParam

if TYPE_CHECKING:
    from .id import CMID


class CMEventType(enum.IntEnum):
    """The type of a `CMEvent`, with the numbers of `rdma_cm_event_type`."""

    ADDR_RESOLVED = 0
    ADDR_ERROR = 1
    ROUTE_RESOLVED = 2
    ROUTE_ERROR = 3
    CONNECT_REQUEST = 4
    CONNECT_RESPONSE = 5
    CONNECT_ERROR = 6
    UNREACHABLE = 7
    REJECTED = 8
    ESTABLISHED = 9
    DISCONNECTED = 10
    DEVICE_REMOVAL = 11
    MULTICAST_JOIN = 12
    MULTICAST_ERROR = 13
    ADDR_CHANGE = 14
    TIMEWAIT_EXIT = 15

    def __str__(self) -> str:
        return self.name


@dataclasses.dataclass(eq=False, repr=False)
class CMEvent:
    """An event of an id, like `rdma_cm_event`. It needs no acknowledgement, and stays valid.

    Attributes:
        type: What happened.
        id: The id that it happened to. For CONNECT_REQUEST that is a new one, which the reader must close.
        status: 0, a negative errno, a reject reason or a SIDR status.
        why: The reason for a failure, in words.
        private_data: The peer's, padded with zeros.
        param: The peer's parameters, for a connection.
        listen_id: The listener, for CONNECT_REQUEST.
        av: The address of a datagram service or a multicast group.
        qp_num: The QP number to send to there.
        qkey: The Q_Key to send with.
        context: What `join_multicast` was given.
    """

    type: CMEventType
    id: "CMID"
    status: int = 0
    why: str = ""
    private_data: bytes = b""
    param: ConnParam | None = None
    listen_id: "CMID | None" = None
    av: AddressVector | None = None
    qp_num: int = 0
    qkey: int = 0
    context: object = None
    origin: object = None  # the membership behind it

    def __repr__(self) -> str:
        status = f" status={self.status}" if self.status else ""
        return f"<CMEvent {self.type}{status} on {self.id}>"

    @property
    def owner(self) -> "CMID":
        """The id whose event it is. Until it is read, a request belongs to its listener.

        :meta private:
        """
        return self.listen_id or self.id

    def explain(self) -> str:
        """Say what happened and, for a failure, why."""
        status = f" with status {self.status}" if self.status else ""
        return f"{self.type} on {self.id}{status}." + (self.why and f"\n  Why: {self.why.rstrip('.')}.")


_ERRNOS = {
    CMEventType.REJECTED: errno.ECONNREFUSED,
    CMEventType.UNREACHABLE: errno.ECONNREFUSED,
    CMEventType.DEVICE_REMOVAL: errno.ENODEV,
}


class CMError(Refusal):
    """A wait for one event got another.

    `errno` comes from a negative status. Otherwise it is ECONNREFUSED for REJECTED and UNREACHABLE, ENODEV for
    DEVICE_REMOVAL, and EPROTO for the rest.

    Attributes:
        event: The event that came.
    """

    event: CMEvent

    @classmethod
    def instead_of(cls, wanted: CMEventType, event: CMEvent) -> Self:
        """Make the error for getting `event` while waiting for `wanted`."""
        code = -event.status if event.status < 0 else _ERRNOS.get(event.type, errno.EPROTO)
        came = f"{event.type} came with status {event.status}" if event.status else f"{event.type} came"
        error = cls(f"get {wanted} on {event.id}", came + (event.why and f": {event.why.rstrip('.')}"), errno=code)
        error.event = event
        return error


class EventChannel(ClosesOnExit):
    """The queue of some ids' events, like `rdma_event_channel`. `host.rdma_cm.create_event_channel` makes it."""

    def __init__(self, process: Process) -> None:
        self.process = process
        self.closed = False
        self.ids: dict[CMID, OrderedDict[CMEvent, None]] = {}  # each with the unread events that name it
        self.events: OrderedDict[CMEvent, None] = OrderedDict()
        self._changed = Condition(process.host.fabric.scheduler)
        process.files[self] = None

    def __repr__(self) -> str:
        return f"<EventChannel of {self.process} on {self.process.host}: {len(self.events)} unread>"

    def add(self, cm_id: "CMID") -> None:
        """Make this the channel of an id.

        :meta private:
        """
        cm_id.channel, self.ids[cm_id] = self, OrderedDict()

    def _queues(self, event: CMEvent) -> list[OrderedDict[CMEvent, None]]:
        return [self.events, *(self.ids[named] for named in (event.id, event.listen_id) if named is not None)]

    def _remove(self, event: CMEvent) -> None:
        for queue in self._queues(event):
            del queue[event]

    def put(self, event: CMEvent) -> None:
        """Queue an event.

        :meta private:
        """
        for queue in self._queues(event):
            queue[event] = None
        self.changed()

    def changed(self) -> None:
        """Wake those who wait for an event.

        :meta private:
        """
        self._changed.notify_all()

    def take(self, owner: "CMID | None" = None) -> CMEvent | None:
        """Remove and return the oldest event, or the oldest of the id `owner`. With none, return None at once."""
        event = self._oldest(owner)
        if event is not None:
            self._remove(event)
            if event.listen_id is not None:
                event.id.on_request_read()
        return event

    def _oldest(self, owner: "CMID | None") -> CMEvent | None:
        queue = self.events if owner is None else self.ids.get(owner, ())
        return next((event for event in queue if owner in (None, event.owner)), None)

    def get_event(self, timeout: float | None = None, *, owner: "CMID | None" = None) -> CMEvent:
        """Block until there is an event, or one of the id `owner`, and return it, like `rdma_get_cm_event`.

        Raises:
            Timeout: None came within `timeout` seconds.
            ClosedError: The channel, or `owner`, is closed.
        """
        what = f"an rdma_cm event on {owner or self.process.host}"
        self._changed.wait_for(lambda: self._oldest(owner) or (owner or self).closed, what, timeout)
        if event := self.take(owner):
            return event
        raise ClosedError(f"cannot wait for {what}: the {'id' if owner else 'channel'} is closed")

    def withdraw(self, cm_id: "CMID", origin: object = None) -> list[CMEvent]:
        """Take back the unread events that name an id, or only those of one origin.

        :meta private:
        """
        withdrawn = [event for event in self.ids[cm_id] if origin in (None, event.origin)]
        for event in withdrawn:
            self._remove(event)
        self.changed()
        return withdrawn

    def close(self) -> None:
        """Close the channel and its ids. Closing again does nothing."""
        if not self.closed:
            self.closed = True
            del self.process.files[self]
            for cm_id in reversed(list(self.ids)):
                cm_id.close()
            self._changed.notify_all()
