"""The part of an id that comes before any connection: its channel, options, addresses, route and QP."""

import contextlib
import dataclasses
import enum
import errno
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

from ..._engine import ClosedError
from ..._engine.enums import PortState, QPState, QPType
from ...device import Device, Port
from ...device.gids import gid_of
from ...errors import Refusal, check_range, check_type
from ...host.closing import ClosesOnExit
from ...sim import Timer, to_ns
from ...verbs import BaseQP, CompletionQueue, ProtectionDomain, QPChanges, QueuePair
from ...verbs.neighbours import find_neighbour
from ..mad import Method
from ..sa import PathRecord, Query
from ..sa.records import IPOIB_QKEY, find_pkey
from .addresses import IP, UDP_QKEY, Address, PortSpace, service_id
from .calls import rdma_call
from .events import CMError, CMEvent, CMEventType, EventChannel
from .roce import path_between

if TYPE_CHECKING:
    from .id import CMID
    from .stack import RdmaCM

Where = Address | IP | str | bytes
_ARP_INTERVAL = 0.1
_DEFAULT_SLOTS = 128


class RdmaCMState(enum.Enum):
    """The state of an id, like the kernel's `rdma_cm_state`. Each value is the state's wording in messages."""

    IDLE = "new"
    BOUND = "bound"
    ADDR_QUERY = "resolving its address"
    ADDR_RESOLVED = "without a route"
    ROUTE_QUERY = "resolving its route"
    ROUTE_RESOLVED = "ready to connect"
    LISTEN = "listening"
    CONNECT = "connecting or connected"
    DISCONNECT = "disconnected"
    REMOVED = "without its device"


@dataclasses.dataclass
class IDOptions:
    reuse_address: bool = False
    af_only: bool | None = None  # unless it is set, true of an IPv4 id alone
    tos: int | None = None
    ack_timeout: int | None = None
    min_rnr_timer: int | None = None


def _require_arp_reply(port: Port, peer: Port | None, remote: Address) -> None:
    what = f"reach {remote.ip}"
    if port.netdev and not remote.plain_ip.is_multicast:
        find_neighbour(what, port.netdev, gid_of(remote.ip))
    for end in (port, peer):
        if end is None or end.state is not PortState.ACTIVE:
            raise Refusal(what, f"{end} is {end.state}" if end else "no host has that address", errno=errno.ETIMEDOUT)
    if port.netdev and port.netdev in port.netdev.network.awaiting_addresses:
        raise Refusal(what, f"{port} has yet to get its addresses back", errno=errno.ETIMEDOUT)


class BaseID(ClosesOnExit):
    def __init__(self, stack: "RdmaCM", channel: EventChannel, space: PortSpace, qp_type: QPType | None) -> None:
        self.host, self.port_space, self.qp_type = stack.host, space, qp_type
        self.blocking = False  # if so, the channel is its own
        self.channel = channel
        self.state = RdmaCMState.IDLE
        self.closed = False
        self.context: Any = None
        self.is_users = not channel.process.in_kernel  # as for a Context: the leak checker skips our own ULPs' ids
        self.origin: object = None  # where it was created, if the leak checker has asked for that
        self.options = IDOptions()
        self.local: Address | None = None
        self.remote: Address | None = None
        self.port: Port | None = None
        self.pkey = 0xFFFF
        self.qkey = 0
        self.dgid = bytes(16)
        self.path: PathRecord | None = None
        self.event: CMEvent | None = None
        self._stack = stack
        self._id = cast("CMID", self)
        self._qp: BaseQP | None = None
        self._owned = contextlib.ExitStack()
        self._resolving: Timer | Query[PathRecord] | None = None
        stack.ids[self._id] = None
        channel.add(self._id)

    def __str__(self) -> str:
        ends = f" {self.local or 'unbound'}" + (f" to {self.remote}" if self.remote else "")
        return f"rdma_cm id{ends} at {self.host}"

    def __repr__(self) -> str:
        return f"<{self}: {'closed' if self.closed else self.state.value}>"

    @property
    def device(self) -> Device | None:
        """The device that the id is bound to, or None."""
        return cast(Device, self.port.node) if self.port else None

    @property
    def sgid(self) -> bytes:
        """The GID that it sends from, or zeros while it has no device."""
        if self.port is None or self.port.netdev is None or self.local is None:
            return self.port.gid if self.port else bytes(16)
        if not self.local.is_any:
            return gid_of(self.local.ip)
        return self.dgid if any(self.dgid) else self.port.gid  # it talks to its own host

    def _require(self, what: str, *states: RdmaCMState) -> None:
        if self.closed or self.host.fabric.engine.closed:
            raise ClosedError(f"cannot {what}: the {'id' if self.closed else 'fabric'} is closed")
        if self.state is RdmaCMState.REMOVED:
            raise Refusal(what, f"the device of {self} is gone", "close the id", errno=errno.ENODEV)
        if states and self.state not in states:
            raise Refusal(what, f"{self} is {self.state.value}", f"do this while it is {states[-1].value}")

    def _bound_port(self, what: str) -> Port:
        self._require(what)
        if self.port is None:
            raise Refusal(what, f"{self} has no device yet", "resolve an address, or bind to host.address")
        return self.port

    # Events

    def report(self, kind: CMEventType, status: int = 0, why: str = "", **details: Any) -> None:
        """Queue an event of this id on its channel.

        :meta private:
        """
        if self.closed or (self.state is RdmaCMState.REMOVED and kind is not CMEventType.DEVICE_REMOVAL):
            return
        event = CMEvent(kind, self._id, status, why, **details)
        if why:
            self.host.fabric.explain(event.explain)
        self.channel.put(event)

    def report_error(self, kind: CMEventType, error: OSError, **details: Any) -> None:
        """Queue an event whose status and reason come from an exception.

        :meta private:
        """
        why = f"cannot {error.what}: {error.why}" if isinstance(error, Refusal) else error.args[0]
        self.report(kind, -(error.errno or errno.EIO), why, **details)

    def expect(self, kind: CMEventType, timeout: float | None = None) -> CMEvent:
        """Block until this id's next event, and return it. It is also kept in `event`.

        Raises:
            CMError: The event is of another type.
            Timeout: None came within `timeout` seconds.
            ClosedError: The id is closed.
        """
        self.event = event = self.channel.get_event(timeout, owner=self._id)
        if event.type is not kind:
            raise CMError.instead_of(kind, event)
        return event

    def _complete(self, kind: CMEventType) -> None:
        if self.blocking:
            self.expect(kind)

    def migrate(self, channel: EventChannel | None) -> None:
        """Move to another channel with the unread events, like `rdma_migrate_id`. None makes the id's calls block.

        Raises:
            Refusal: The channel is closed, or is on another host.
        """
        self._require("migrate an id")
        self._stack.check_channel("migrate an id", channel)
        if channel is not self.channel:
            self._move(channel)

    def _move(self, channel: EventChannel | None) -> None:
        old, owned = self.channel, self.blocking
        self.blocking, new = channel is None, channel or EventChannel(old.process)
        events = old.withdraw(self._id)
        for cm_id in {self._id: None} | {event.id: None for event in events}:
            events += old.withdraw(cm_id)
            del old.ids[cm_id]
            new.add(cm_id)
        for event in events:
            new.put(event)
        if owned:
            old.close()

    # Addresses

    @rdma_call("bind_addr")
    def bind(self, address: Where = "0.0.0.0", port: int = 0) -> None:
        """Bind a new id to a local address, like `rdma_bind_addr`.

        Port 0 takes a free one. A wildcard or 127.0.0.1 stands for all the host's devices, and 16 bytes are a GID.

        Raises:
            Refusal: The address is not this host's (EADDRNOTAVAIL), or the port is taken (EADDRINUSE or, if either
                address is a wildcard, EADDRNOTAVAIL).
        """
        self._bind(address, port)

    def _bind(self, address: Where = "0.0.0.0", port: int = 0) -> None:
        self._require("bind", RdmaCMState.IDLE)
        local = Address.of(address, port)
        # 127.0.0.1 is the host's own address, and so brings a device. A connection with no port number, though, is how
        # libraries say that they have not chosen one.
        undecided = local.is_any and (not int(local.plain_ip) or not (local.port or self.qp_type is QPType.UD))
        ib_port = None if undecided else self._stack.own_port(local)
        self.local, self.state = self._stack.claim(self._id, local), RdmaCMState.BOUND
        if ib_port is not None:
            self._attach(ib_port, local.pkey)

    def _attach(self, port: Port, pkey: int | None) -> None:
        self.host.mad.watch(port)
        self.port, self.pkey = port, pkey or port.pkeys[0] | 0x8000

    @rdma_call("resolve_addr")
    def resolve_addr(self, address: Where, port: int = 0, *, source: Where | None = None, timeout: float = 2) -> None:
        """Choose the local device and find the peer's GID, like `rdma_resolve_addr`.

        The id must be new or bound. A new one is bound to `source`. 127.0.0.1 is the caller's own host, and 16 bytes
        are a GID. The outcome is ADDR_RESOLVED, or ADDR_ERROR with ETIMEDOUT unless the peer exists and both ports are
        ACTIVE within `timeout` seconds.

        Raises:
            Refusal: The two addresses are of different families, or the host has no device (ENODEV).
        """
        what = "resolve an address"
        self._require(what, RdmaCMState.BOUND, RdmaCMState.IDLE)
        remote, deadline_ns = Address.of(address, port), self.host.fabric.now_ns + to_ns(timeout)
        local = self.local or (remote.wildcard() if source is None else Address.of(source))
        if (local.is_gid, local.ip.version) != (remote.is_gid, remote.ip.version):
            raise Refusal(what, f"{local.ip} and {remote.ip} are of different address families")
        if not self.host.devices:
            raise Refusal(what, f"{self.host} has no device", errno=errno.ENODEV)
        if self.state is RdmaCMState.IDLE:
            self._bind(local)
        self.remote, self.state = remote, RdmaCMState.ADDR_QUERY
        self._later(0, lambda: self._find_peer(remote, deadline_ns))
        self._complete(CMEventType.ADDR_RESOLVED)

    def _later(self, seconds: float, callback: Callable[[], None]) -> None:
        self._resolving = self.host.fabric.scheduler.call_later(seconds, callback)

    def _find_peer(self, remote: Address, deadline_ns: int) -> None:
        assert self.local is not None
        try:
            port, peer = self._stack.route(self.port, remote)
            if not (remote.is_any or remote.is_gid):
                _require_arp_reply(port, peer, remote)
            source = self._stack.source_ip(port, remote) if self.local.is_any else self.local.ip
            if port.netdev:
                self.dgid = port.netdev.source_gid(gid_of(remote.ip)) if remote.is_any else gid_of(remote.ip)
            else:
                self.dgid = remote.ip.packed if peer is None else peer.gid
            if self.port is None:
                self._attach(port, remote.pkey)
        except Refusal as refusal:
            if refusal.errno == errno.ETIMEDOUT and (left_ns := deadline_ns - self.host.fabric.now_ns) > 0:
                self._later(min(_ARP_INTERVAL, left_ns / 1e9), lambda: self._find_peer(remote, deadline_ns))
            else:
                self.state = RdmaCMState.BOUND
                self.report_error(CMEventType.ADDR_ERROR, refusal)
            return
        self.local = self.local._replace(ip=source)
        if remote.is_gid and remote.is_any:
            self.remote = remote._replace(ip=self.local.ip)
        self.state = RdmaCMState.ADDR_RESOLVED
        self.report(CMEventType.ADDR_RESOLVED)

    @rdma_call("resolve_route")
    def resolve_route(self, timeout: float = 2) -> None:
        """Ask the SA for a path, like `rdma_resolve_route`. It is valid after ADDR_RESOLVED.

        The outcome is ROUTE_RESOLVED, or ROUTE_ERROR: with ETIMEDOUT if the SA is silent for `timeout` seconds, and
        with EINVAL if it refuses. RoCE has no SA, so there it cannot fail.
        """
        self._require("resolve a route", RdmaCMState.ADDR_RESOLVED)
        assert self.port is not None
        assert self.remote is not None
        service = service_id(self.port_space, self.remote.port)
        record = PathRecord(
            sgid=self.sgid, dgid=self.dgid, pkey=self.pkey, num_paths=1, reversible=1, service_id=service
        )
        if self.options.tos is not None:
            tos_field = "qos_class" if self.remote.ip.version == 4 else "traffic_class"
            record = record.replace(**{tos_field: self.options.tos})
        if self.port.netdev:
            path = path_between(self.port.netdev, record, self.options.tos or 0, self.options.ack_timeout)
            self._later(0, lambda: self._take_path(path))
        else:
            self._resolving = self.host.sa.query(
                Method.GET, record, port=self.port, timeout=timeout, on_done=self._on_path_query, patient=True
            )
        self.state = RdmaCMState.ROUTE_QUERY
        self._complete(CMEventType.ROUTE_RESOLVED)

    def _on_path_query(self, query: Query[PathRecord]) -> None:
        if query.error is None:
            self._take_path(query.records[0])
        else:
            self.state = RdmaCMState.ADDR_RESOLVED
            self.report_error(CMEventType.ROUTE_ERROR, query.error)

    def set_path(self, path: PathRecord) -> None:
        """Use this path instead of asking the SA. It is valid after ADDR_RESOLVED, and brings ROUTE_RESOLVED."""
        self._require("set a path", RdmaCMState.ADDR_RESOLVED)
        check_type("set a path", "path", path, PathRecord)
        self._take_path(path)
        self._complete(CMEventType.ROUTE_RESOLVED)

    def _take_path(self, path: PathRecord) -> None:
        self.path, self.state = path, RdmaCMState.ROUTE_RESOLVED
        self.report(CMEventType.ROUTE_RESOLVED)

    def set_option(self, **options: int) -> None:
        """Set options, like `rdma_set_option`. If one is refused, none is changed.

        `reuse_address` lets ids share a port until one listens: set it before binding. `af_only` confines an id to its
        address family: set it before listening or resolving. `tos` is up to 255. `ack_timeout` and `min_rnr_timer` are
        up to 31, and replace the QP's attributes.

        Raises:
            Refusal: A value is out of range or comes too late, or `ack_timeout` is given for an id that is not RC or
                XRC_SEND.
            TypeError: There is no such option.
        """
        what = "set an option"
        self._require(what)
        changed = dataclasses.replace(self.options, **options)  # type: ignore[arg-type]
        for name, highest in (("tos", 255), ("ack_timeout", 31), ("min_rnr_timer", 31)):
            check_range(what, name, options.get(name, 0), 0, highest)
        if "ack_timeout" in options and self.qp_type not in (QPType.RC, QPType.XRC_SEND):
            raise Refusal(what, "ack_timeout is for reliable connections")
        if "reuse_address" in options and (self.state is RdmaCMState.LISTEN or not changed.reuse_address):
            self._require("set reuse_address", RdmaCMState.IDLE)
        if "af_only" in options:
            self._require("set af_only", RdmaCMState.BOUND, RdmaCMState.IDLE)
        self.options = changed

    # The QP

    def _set_qkey(self, qkey: int = 0) -> int:
        if qkey and self.qkey not in (0, qkey):
            raise Refusal(f"use the Q_Key {qkey:#x}", f"{self} already has {self.qkey:#x}")
        self.qkey = self.qkey or qkey or (IPOIB_QKEY if self.port_space is PortSpace.IPOIB else UDP_QKEY)
        return self.qkey

    def init_qp_attr(self, state: QPState) -> QPChanges:
        """Return the keywords of `qp.modify` that need no connection."""
        what = f"give the attributes for {state}"
        port = self._bound_port(what)
        if self.qp_type is QPType.UD and state is not QPState.INIT:
            return {"state": state, "sq_psn": 0} if state is QPState.RTS else {"state": state}
        if state is not QPState.INIT:
            raise Refusal(what, f"{self} has no connection", "wait for CONNECT_REQUEST or CONNECT_RESPONSE")
        index = find_pkey(port, self.pkey)
        if index is None:
            raise Refusal(what, f"{port} is not in the partition {self.pkey:#06x}", errno=errno.ENOENT)
        if self.qp_type is QPType.UD:
            return {"state": state, "pkey_index": index, "port_num": port.number, "qkey": self._set_qkey()}
        return {"state": state, "pkey_index": index, "port_num": port.number, "access": 0}

    @property
    def qp(self) -> QueuePair:
        """The QP that `create_qp` made.

        Raises:
            Refusal: It has made none.
        """
        if not isinstance(self._qp, QueuePair):
            raise Refusal(f"use the QP of {self}", "it has none", "call create_qp")
        return self._qp

    def create_qp(self, pd: ProtectionDomain | None = None, **keywords: Any) -> QueuePair:
        """Create a QP that the id moves through its states and closes, like `rdma_create_qp`.

        The id must have a device. The QP is left in INIT, or for UD in RTS. Keywords are those of `pd.create_qp`.
        Without a PD or a `send_cq`, the id makes its own, and closes those too: see `qp.pd` and `qp.send_cq`.

        Raises:
            Refusal: The id has no device or already has a QP, the PD is on another device, or the device refuses.
        """
        what = "create a QP"
        port, kind = self._bound_port(what), self.qp_type or QPType.RC
        if self.managed_qp() is not None:
            raise Refusal(what, f"{self} has one", "close that first")
        if pd is not None:
            check_type(what, "pd", pd, ProtectionDomain)
        if (cq := keywords.get("send_cq")) is not None:
            check_type(what, "send_cq", cq, CompletionQueue)
        if pd is not None and pd.device is not port.node:
            raise Refusal(what, f"{pd} is on {pd.device}, and {self} uses {port.node}")
        with contextlib.ExitStack() as made:
            if pd is None:
                process = self.channel.process
                context = cq.context if cq else made.enter_context(self.host.open(self.device, process=process))
                pd = made.enter_context(context.alloc_pd())
            if "send_cq" not in keywords:
                slots = sum(keywords.get(name) or _DEFAULT_SLOTS for name in ("max_send_wr", "max_recv_wr"))
                keywords["send_cq"] = made.enter_context(pd.context.create_cq(2 * slots))  # queues may be rounded up
            qp = made.enter_context(pd.create_qp(kind, **keywords))
            for state in (QPState.INIT, QPState.RTR, QPState.RTS) if kind is QPType.UD else (QPState.INIT,):
                qp.modify(**self.init_qp_attr(state))
            self._owned.enter_context(made.pop_all())
        self._qp = qp
        return qp

    def managed_qp(self) -> BaseQP | None:
        """Return the QP that `create_qp` made, if it is still open.

        :meta private:
        """
        return None if self._qp is None or self._qp.closed else self._qp

    # The end

    def _stop_resolving(self) -> None:
        if self._resolving is not None:
            self._resolving.cancel()

    def on_device_removal(self) -> None:
        """Report DEVICE_REMOVAL.

        :meta private:
        """
        device = self.device
        assert device is not None
        self._stop_resolving()
        self.state = RdmaCMState.REMOVED
        what = "was removed" if device.removed else "has failed"
        self.report(CMEventType.DEVICE_REMOVAL, why=f"{device.name} of {self.host} {what}")

    def close(self) -> None:
        """Destroy the id in any state, like `rdma_destroy_id`. Closing again does nothing.

        It tells the peer, leaves its groups, drops its unread events, and closes what `create_qp` made.
        """
        if self.closed:
            return
        self.closed = True
        unread = self.channel.withdraw(self._id)
        del self.channel.ids[self._id]
        self._stack.release(self._id)
        for event in unread:
            event.id.close()
        if not self.host.fabric.engine.closed:
            self._id._release()
        self._owned.close()
        if self.blocking:
            self.channel.close()
