"""An open device."""

from collections import deque
from collections.abc import Callable, Hashable

from .._engine import Cause, ClosedError
from .._engine.enums import EventType, Why
from ..device import Device, GIDEntry, Port, PortAttributes, Profile
from ..errors import check_range
from ..host import ClosesOnExit, Process
from ..sim import Condition
from .calls import verb
from .cq import CompletionChannel, CompletionQueue
from .device_memory import DeviceMemory
from .events import AsyncEvent
from .keyed import MemoryWindow
from .pd import ProtectionDomain
from .qp_state import BaseQP
from .registry import Registry
from .resource import Resource
from .xrc import XRCDomain

_NO_CAUSE = Cause(Why.NOTHING)


class Context(ClosesOnExit):
    """An open device, made by `Host.open`.

    Objects that are used together must come from one context. A verb raises `ClosedError` once the context is closed,
    and `DeviceError` once the device has failed. A verb that creates an object raises `ExhaustedError` if the device's
    pool of them is empty.
    """

    closing_verb = "close_device"

    def __init__(self, device: Device, process: Process, registry: Registry) -> None:
        device.require_working(f"open {device.name}")
        device.before_use()
        self.device = device
        self.process = process
        self.engine = device.engine
        self.registry = registry
        self.scheduler = device.scheduler
        self.scheduler.take_reports()
        self.handle = next(self.registry.handles)
        # For a context that a real kernel has from boot: no hook sees its verbs, and no quirk or pool refuses them.
        self.from_boot = False
        self.is_users = not process.in_kernel  # findings are about the user's code, and not the library's ULPs
        self.origin: object = self.registry.locate and self.registry.locate()
        self.closed = False
        self.resources: dict[Resource, None] = {}
        self.events: deque[AsyncEvent] = deque()
        self.on_event: Callable[[AsyncEvent], object] | None = None  # called once it is queued
        self.on_purge: Callable[[int], object] | None = None  # called with how many unread events went with an object
        self.acknowledged = Condition(self.scheduler)
        self._event_arrived = Condition(self.scheduler)
        device.contexts.append(self)
        process.contexts.append(self)

    def __repr__(self) -> str:
        return f"<Context of {self.process} on {self.device}{', closed' if self.closed else ''}>"

    def _repr_html_(self) -> str:
        from ..render.notebook import table

        return table(self, ([repr(resource).strip("<>")] for resource in self.resources))

    def require_open(self, what: str) -> None:
        """:meta private:"""
        if self.closed:
            raise ClosedError(f"cannot {what}: the {'fabric' if self.engine.closed else 'context'} is closed")
        self.device.require_working(what)

    @verb()
    def query_device(self) -> Profile:
        """Return the device's profile, which holds its limits and features."""
        self.require_open("query the device")
        return self.device.profile

    @verb()
    def query_port(self, port_num: int = 1) -> PortAttributes:
        """Return a port's state, LID, SM LID, MTU, GID and counts of bad P_Keys and Q_Keys. Ports count from 1."""
        self.require_open("query a port")
        port = self.device.port(port_num)
        attributes = port.query()
        if not attributes.lid:
            self.registry.auditor.paths.read_lid_zero(port, self)
        return attributes

    @verb()
    def query_gid(self, port_num: int = 1, index: int = 0) -> bytes:
        """Return the 16 bytes of a GID slot. An empty slot reads as zeros. On InfiniBand only slot 0 is filled."""
        self.require_open("query a GID")
        gids = self.device.port(port_num).gids
        index = check_range("query a GID", "index", index, 0, self.device.profile.gid_tbl_len - 1, "last GID slot")
        return next((entry.gid for entry in gids if entry.slot == index), bytes(16))

    @verb("query_gid")
    def query_gid_table(self, port_num: int = 1) -> list[GIDEntry]:
        """Return the filled slots of a port's GID table."""
        self.require_open("query the GID table")
        return self.device.port(port_num).gids

    @verb()
    def query_pkey(self, port_num: int = 1, index: int = 0) -> int:
        """Return the P_Key in one slot of a port's table."""
        self.require_open("query a P_Key")
        pkeys = self.device.port(port_num).pkeys
        return pkeys[check_range("query a P_Key", "index", index, 0, len(pkeys) - 1, "last P_Key slot")]

    @verb()
    def alloc_pd(self) -> ProtectionDomain:
        """Allocate a protection domain."""
        return ProtectionDomain(self, None)

    @verb()
    def alloc_parent_domain(self, pd: ProtectionDomain) -> ProtectionDomain:
        """Allocate a second handle on the protection domain `pd`, which cannot be closed before it.

        Raises:
            UnsupportedError: The profile lacks `parent_domains`.
        """
        return ProtectionDomain(self, pd)

    @verb()
    def create_comp_channel(self) -> CompletionChannel:
        """Create a channel, on which a task can sleep until one of its CQs has a completion."""
        return CompletionChannel(self)

    @verb()
    def create_cq(
        self,
        cqe: int,
        *,
        channel: CompletionChannel | None = None,
        comp_vector: int = 0,
        timestamps: bool = False,
        ignore_overrun: bool = False,
    ) -> CompletionQueue:
        """Create a completion queue.

        Args:
            cqe: How many completions it must hold, up to the profile's `max_cqe`. `cq.cqe` is the size granted.
            channel: Where its events go after `req_notify`.
            comp_vector: A vector below the profile's `num_comp_vectors`. It is checked, and has no other effect.
            timestamps: Whether completions have a `timestamp_ns`. The profile must offer `timestamps`.
            ignore_overrun: Whether an overrun passes without CQ_ERR.
        """
        return CompletionQueue(self, cqe, channel, comp_vector, timestamps, ignore_overrun)

    @verb()
    def alloc_dm(self, length: int) -> DeviceMemory:
        """Allocate `length` bytes of memory on the device.

        Raises:
            UnsupportedError: The profile's `max_dm_size` is 0.
        """
        return DeviceMemory(self, length)

    @verb()
    def open_xrcd(self, key: Hashable = None, *, create: bool = True, exclusive: bool = False) -> XRCDomain:
        """Open an XRC domain.

        Contexts of one device share a domain by giving the same `key`, as programs do by opening one file. With no key
        the domain is private.

        Raises:
            Refusal: No domain has the key and `create` is false (EAGAIN), or one has it and `exclusive` is true
                (EINVAL).
            UnsupportedError: The profile lacks `xrc`.
        """
        return XRCDomain(self, key, create, exclusive)

    @verb()
    def get_async_event(self, timeout: float | None = None) -> AsyncEvent:
        """Block until there is an asynchronous event, and return the oldest.

        Call its `ack` afterwards: until then, closing the QP, CQ or SRQ concerned blocks.

        Raises:
            Timeout: None came within `timeout` seconds.
        """
        self.await_event(timeout)
        event = self.events.popleft()
        event.await_ack()
        return event

    def await_event(self, timeout: float | None = None) -> None:
        """Block until there is an event, and leave it unread.

        :meta private:
        """
        self.scheduler.take_reports()
        what = f"an async event on {self.device}"
        self._event_arrived.wait_for(lambda: self.events or self.closed, what, timeout)
        if self.closed:
            self.require_open("get an async event")

    def take_async_events(self) -> list[AsyncEvent]:
        """Return all the unread events, already acknowledged. This never blocks."""
        self.scheduler.take_reports()
        events = list(self.events)
        self.events.clear()
        return events

    def queue_event(self, kind: EventType, element: Port | Device | Resource, cause: Cause = _NO_CAUSE) -> None:
        """:meta private:"""
        event = AsyncEvent(self, kind, element, cause)
        self.events.append(event)
        if self.registry.trace.recorder and isinstance(element, Resource):
            self.registry.trace.recorder.async_event(self.device, kind, element, event.explain(), cause)
        self._event_arrived.notify_all()
        if cause.code:
            self.device.host.fabric.explain(event.explain)
        if self.on_event is not None:
            self.on_event(event)

    def forget(self, resource: Resource) -> None:
        """:meta private:"""
        self.resources.pop(resource, None)
        for event in (purged := [event for event in self.events if event.element is resource]):
            self.events.remove(event)
        if purged and self.on_purge is not None:
            self.on_purge(len(purged))
        self.acknowledged.notify_all()

    @verb()
    def close(self) -> None:
        """Destroy everything that was made from the context, and close it. Closing it again does nothing."""
        if self.closed:
            return
        newest_first = list(reversed(self.resources))
        # The kernel's order. A window may be bound to a newer region, and a QP that outlived its regions would answer
        # a peer with an access error, where a process that is gone gives no answer.
        for resource in sorted(
            newest_first, key=lambda r: (not isinstance(r, MemoryWindow), not isinstance(r, BaseQP))
        ):
            resource.close_with_users()
        self.device.contexts.remove(self)
        self.process.contexts.remove(self)
        self.abandon()

    def abandon(self) -> None:
        """:meta private:"""
        self.closed = True
        for resource in self.resources:
            resource.abandon()
        self._event_arrived.notify_all()


def contexts_of(owner: Device | Process) -> list[Context]:
    return [context for context in owner.contexts if isinstance(context, Context)]
