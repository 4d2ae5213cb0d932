"""An rdma_cm id: listening, connecting and multicast, as the kernel's cma has them."""

import contextlib
import errno
from typing import TYPE_CHECKING, Any

from ..._engine.enums import QPState, QPType
from ...errors import Refusal, check_range
from ...verbs import QPChanges, QueuePair
from ..cm import Connection, ConnParam, IBCMEventType, Notification, SIDRExchange, State
from ..cm.messages import REJ, REP, REQ, SIDR_REP, SIDR_REQ, RejectReason, SIDRStatus
from ..mad import Record
from ..mad.datagram import name_of
from ..sa import JoinState, MCMemberRecord
from .addresses import Address, IPHeader, PortSpace, service_id
from .calls import rdma_call
from .endpoint import BaseID, RdmaCMState, Where
from .events import CMEventType, EventChannel
from .group import IDMembership
from .roce import OwnMembership

if TYPE_CHECKING:
    from .stack import RdmaCM

MAX_DEPTH = 0xFF  # as a depth: the most that is possible
_MAX_BACKLOG = 1024
_REJECTIONS: dict[int, str] = {
    RejectReason.INVALID_SERVICE_ID: "nothing listens on that address and port",
    RejectReason.CONSUMER_DEFINED: "the peer's program refused the connection, or closed its id",
    RejectReason.TIMEOUT: "the peer gave up waiting, or closed its id",
    RejectReason.STALE_CONNECTION: "the peer still has an earlier connection to this QP",
}


def _check_room(what: str, private_data: bytes, message: type[Record], header: int = 0) -> None:
    room = message.layout["private_data"].width // 8 - header
    if not isinstance(private_data, bytes | bytearray):
        raise TypeError(f"cannot {what}: private_data must be bytes, not {type(private_data).__name__}")
    if len(private_data) > room:
        raise Refusal(what, f"private_data has {len(private_data)} bytes, and a {message.__name__} has room for {room}")


class CMID(BaseID):
    """An `rdma_cm_id`. `host.rdma_cm.create_id` makes it.

    With a channel, outcomes arrive as events. Without one, each call waits for its own event, leaves it in `event`, and
    raises `CMError` for any other. Private data is copied, and arrives padded with zeros.

    A call in the wrong state raises `Refusal` with EINVAL, or with ENODEV once the device is gone. After `close` it
    raises `ClosedError`.

    Attributes:
        state: Its `RdmaCMState`.
        local: Its own `Address`, once it is bound.
        remote: The peer's.
        port: The local port, once it has a device.
        path: The `PathRecord`, once it has a route.
        event: The last event that `expect` or a blocking call took.
        context: Anything that the user cares to keep here. A request's id starts with its listener's.
        exchange: The `Connection` or `SIDRExchange` beneath it, which the kernel calls its `ib_cm_id`.
    """

    def __init__(self, stack: "RdmaCM", channel: EventChannel, space: PortSpace, qp_type: QPType | None) -> None:
        super().__init__(stack, channel, space, qp_type)
        self.backlog = 0  # how many more unread requests a listener takes
        self.exchange: Connection | SIDRExchange | None = None
        self._listener: CMID | None = None  # until its request is read
        self._groups: dict[Address, IDMembership] = {}

    # Listening

    @rdma_call("listen")
    def listen(self, backlog: int = 0) -> None:
        """Listen for requests, like `rdma_listen`.

        The id must be new, bound or listening. A new one is bound to a free port. Requests beyond `backlog` unread ones
        are dropped, and their senders try again. 0 stands for the most, which is 1024.

        Raises:
            Refusal: Another id shares the port (EADDRINUSE or, with a wildcard, EADDRNOTAVAIL).
        """
        self._require("listen", RdmaCMState.IDLE, RdmaCMState.BOUND, RdmaCMState.LISTEN)
        if self.state is RdmaCMState.IDLE:
            self._bind()
        if self.state is RdmaCMState.BOUND:
            self._stack.start_listening(self)
        self.backlog, self.state = backlog if 0 < backlog < _MAX_BACKLOG else _MAX_BACKLOG, RdmaCMState.LISTEN

    def take_request(self, request: Notification, local: Address, remote: Address, private_data: bytes) -> None:
        """Make the id of an incoming request, and report CONNECT_REQUEST.

        :meta private:
        """
        exchange: Connection | SIDRExchange = request.source
        if not self.backlog:
            exchange.ignore()
            return
        self.backlog -= 1
        kind = exchange.params.qp_type if isinstance(exchange, Connection) else QPType.UD
        child = CMID(self._stack, self.channel, self.port_space, kind)
        child.local, child.remote, child.state = local, remote, RdmaCMState.CONNECT
        child.context, child.options, child.exchange, child._listener = self.context, self.options, exchange, self
        child.is_users = self.is_users
        child._attach(exchange.port, request.message.pkey)
        exchange.handler, param = child._cm_handler, None
        if isinstance(exchange, Connection):
            assert exchange.peer is not None
            child.path, child.dgid = exchange.params.path, exchange.params.path.dgid
            param = exchange.peer._replace(private_data=private_data)
            exchange.ask_for_time(at_once=False)
        child.report(CMEventType.CONNECT_REQUEST, private_data=private_data, param=param, listen_id=self)

    def on_request_read(self) -> None:
        """Give the listener its backlog slot back, since this id's CONNECT_REQUEST has been read.

        :meta private:
        """
        listener, self._listener = self._listener, None
        if listener is not None:
            listener.backlog += 1
            if listener.blocking:
                self._move(None)

    def get_request(self, timeout: float | None = None, **qp_keywords: Any) -> "CMID":
        """Block until a peer asks this listener, and return a new id with a QP, like `rdma_get_request`.

        Keywords are those of `create_qp`. Post receives, then call `accept` or `reject`. The caller closes the new id.

        Raises:
            Timeout: No request came within `timeout` seconds.
            Refusal: The id is not listening, or the QP could not be created, in which case the peer is rejected.
        """
        self._require("wait for a request", RdmaCMState.LISTEN)
        event = self.expect(CMEventType.CONNECT_REQUEST, timeout)
        with contextlib.ExitStack() as undo:
            child = undo.enter_context(event.id)
            child.event = event
            child.create_qp(**qp_keywords)
            undo.pop_all()
        return child

    # Connecting

    def init_qp_attr(self, state: QPState) -> QPChanges:
        """Return the keywords of `qp.modify` that take a QP of your own to `state`, like `rdma_init_qp_attr`.

        Raises:
            Refusal: The id has no device, its port is not in the partition (ENOENT), or it is not a datagram id and RTR
                or RTS is asked for before CONNECT_REQUEST or CONNECT_RESPONSE.
        """
        if not isinstance(self.exchange, Connection):
            return super().init_qp_attr(state)
        self._require(f"give the attributes for {state}")
        changes, options = self.exchange.qp_attributes(state), self.options
        if "timeout" in changes and options.ack_timeout is not None:
            changes["timeout"] = options.ack_timeout
        if "min_rnr_timer" in changes and options.min_rnr_timer is not None:
            changes["min_rnr_timer"] = options.min_rnr_timer
        return changes

    def _offer(self, what: str, private_data: bytes, asked: ConnParam | None, fields: dict[str, int]) -> ConnParam:
        """Depths default to the most that the device and, if it has spoken, the peer allow."""
        assert self.device is not None
        profile, qp = self.device.profile, self.managed_qp()
        if qp is not None:
            fields |= {"qp_num": qp.qp_num, "srq": isinstance(qp, QueuePair) and qp.srq is not None}
        elif "qp_num" not in fields:
            raise Refusal(what, f"{self} has no QP", "call create_qp, or give the qp_num of your own")
        for name, limit in (("responder_resources", "max_qp_rd_atom"), ("initiator_depth", "max_qp_init_rd_atom")):
            highest, depth = getattr(profile, limit), fields.get(name, MAX_DEPTH)
            if depth == MAX_DEPTH:
                fields[name] = min(highest, getattr(asked, name, profile.max_qp_rd_atom))
            elif qp is not None:
                check_range(what, name, depth, 0, highest, limit)
        offer = ConnParam(private_data=private_data, **fields)
        return offer._replace(retry_count=min(offer.retry_count, 7), rnr_retry_count=min(offer.rnr_retry_count, 7))

    @rdma_call("connect")
    def connect(self, /, private_data: bytes = b"", **fields: int) -> None:
        """Connect, like `rdma_connect`. It is valid after ROUTE_RESOLVED.

        Keywords are the fields of `ConnParam`, such as `responder_resources`, `initiator_depth`, `retry_count` and
        `rnr_retry_count`. The two depths default to the most that the device allows.

        The outcome is ESTABLISHED, REJECTED, UNREACHABLE or CONNECT_ERROR. An id that has not made its QP needs
        `qp_num`, and gets CONNECT_RESPONSE instead of ESTABLISHED: move the QP as `init_qp_attr` says, and call
        `establish`. A datagram id looks the service up, and its ESTABLISHED has the peer's `av`, `qp_num` and `qkey`.

        Raises:
            Refusal: There is no QP, a depth is beyond the device's limit, or the private data is too long. There is
                room for 56 bytes, or 180 for a datagram id, and for 36 more with a GID as the address.
        """
        what = "connect"
        self._require(what, RdmaCMState.ROUTE_RESOLVED)
        local, remote, path = self.local, self.remote, self.path
        assert local and remote and path  # noqa: PT018
        header = b"" if remote.is_gid else bytes(IPHeader.between(local, remote))
        service, cm, is_datagram = service_id(self.port_space, remote.port), self.host.cm, self.qp_type is QPType.UD
        _check_room(what, private_data, SIDR_REQ if is_datagram else REQ, len(header))
        if is_datagram:
            self.exchange = cm.look_up(path, service, self._cm_handler, header + private_data)
        else:
            offer = self._offer(what, header + private_data, None, fields)
            self.exchange = cm.connect(path, service, offer, self._cm_handler, qp_type=self.qp_type or QPType.RC)
        self.state = RdmaCMState.CONNECT
        self._complete(CMEventType.ESTABLISHED if is_datagram or self.managed_qp() else CMEventType.CONNECT_RESPONSE)

    def _modify_qp_rts(self, offer: ConnParam | None) -> None:
        if qp := self.managed_qp():
            assert isinstance(self.exchange, Connection)
            if offer is not None:
                self.exchange.params.set_depths(offer)
            for state in (QPState.INIT, QPState.RTR, QPState.RTS):
                qp.modify(**self.init_qp_attr(state))

    def _modify_qp_err(self) -> None:
        if (qp := self.managed_qp()) and not qp.device.failed and qp.state is not QPState.RESET:
            qp.modify(state=QPState.ERR)

    def _exchange_in(self, what: str, *states: State) -> Connection | SIDRExchange:
        self._require(what, RdmaCMState.DISCONNECT, RdmaCMState.CONNECT)
        assert self.exchange is not None
        if states and self.exchange.state not in states:
            raise Refusal(what, f"the connection of {self} is in {self.exchange.state}, not {states[0]}")
        return self.exchange

    def _connection(self, what: str) -> Connection:
        exchange = self._exchange_in(what)
        if not isinstance(exchange, Connection):
            raise Refusal(what, f"{self} is a datagram id, and has no connection")
        return exchange

    @rdma_call("accept")
    def accept(self, /, private_data: bytes = b"", *, qkey: int = 0, **fields: int) -> None:
        """Accept the request that made this id, like `rdma_accept`, and take its QP to RTS.

        Keywords are the fields of `ConnParam`. The two depths default to the most that the device and the peer allow.
        The outcome is ESTABLISHED, REJECTED or UNREACHABLE. A datagram id gets no event, and may give a `qkey`.

        Raises:
            Refusal: The request no longer awaits an answer, there is no QP and no `qp_num`, or there are more than 196
                bytes of private data (136 for a datagram id). If the QP cannot be moved, the peer is rejected too.
        """
        what = "accept"
        exchange = self._exchange_in(what, State.REQ_RECEIVED)
        if isinstance(exchange, SIDRExchange):
            _check_room(what, private_data, SIDR_REP)
            exchange.answer(self._offer(what, private_data, None, fields).qp_num, self._set_qkey(qkey), private_data)
            return
        _check_room(what, private_data, REP)
        offer = self._offer(what, private_data, exchange.peer, fields)
        try:
            self._modify_qp_rts(offer)
            exchange.accept(offer)
        except Refusal:
            self._modify_qp_err()
            exchange.reject()
            raise
        self._complete(CMEventType.ESTABLISHED)

    def establish(self) -> None:
        """Send the RTU, like `rdma_establish`. It is valid after CONNECT_RESPONSE, and no event follows."""
        self._connection("establish").confirm()

    def notify(self) -> None:
        """Establish an accepted connection without waiting for the RTU, like `rdma_notify`.

        Call it after COMM_EST or a first completion. The outcome is ESTABLISHED.

        Raises:
            Refusal: The connection is already established (EISCONN), or has not been accepted.
        """
        connection = self._connection("notify")
        if connection.state is State.ESTABLISHED:
            raise Refusal("notify", f"{self} is already established", errno=errno.EISCONN)
        connection.notify_established()

    @rdma_call("reject")
    def reject(self, private_data: bytes = b"", reason: int = RejectReason.CONSUMER_DEFINED) -> None:
        """Reject a connection that is being set up, like `rdma_reject`.

        The peer gets REJECTED with `reason` as its status or, if it is a datagram id, UNREACHABLE with status 2.

        Raises:
            Refusal: It is too late, or there are more than 148 bytes of private data (136 for a datagram id).
        """
        exchange = self._exchange_in("reject")
        if isinstance(exchange, SIDRExchange):
            exchange.answer(private_data=private_data, status=SIDRStatus.REJECTED)
        else:
            exchange.reject(reason, private_data)

    @rdma_call("disconnect")
    def disconnect(self) -> None:
        """Flush the id's QP, and send the DREQ or the DREP, like `rdma_disconnect`. It never blocks.

        It is valid from `connect` or CONNECT_REQUEST on. The peer gets DISCONNECTED now, and this end gets it when the
        peer disconnects or closes its id. If the DREQ goes unanswered, the event has ETIMEDOUT.
        """
        exchange = self._exchange_in("disconnect")
        self._modify_qp_err()
        if isinstance(exchange, Connection) and exchange.state in (State.ESTABLISHED, State.DREQ_RECEIVED):
            exchange.disconnect()

    def _cm_handler(self, event: Notification) -> None:
        kind, message = event.type, event.message
        if self.state is not (RdmaCMState.DISCONNECT if kind is IBCMEventType.TIMEWAIT_EXIT else RdmaCMState.CONNECT):
            return
        if kind in (IBCMEventType.DREQ_RECEIVED, IBCMEventType.DREP_RECEIVED, IBCMEventType.DREQ_UNANSWERED):
            self.state = RdmaCMState.DISCONNECT
        if event.error is not None:
            ending = kind is IBCMEventType.DREQ_UNANSWERED
            self.report_error(CMEventType.DISCONNECTED if ending else CMEventType.UNREACHABLE, event.error)
        elif isinstance(message, SIDR_REP):
            self._on_sidr_rep(message)
        elif isinstance(message, REP):
            self._on_rep(event.source)
        elif isinstance(message, REJ):
            self._modify_qp_err()
            meaning = _REJECTIONS.get(message.reason, "the peer's CM refused the connection")
            why = f"{meaning} (reject reason {message.reason}, {name_of(RejectReason, message.reason)})"
            self.report(CMEventType.REJECTED, message.reason, why, private_data=message.private_data)
        elif kind is IBCMEventType.ESTABLISHED:
            self.report(CMEventType.ESTABLISHED)
        elif kind is not IBCMEventType.MRA_RECEIVED:
            self.report(CMEventType.TIMEWAIT_EXIT if kind is IBCMEventType.TIMEWAIT_EXIT else CMEventType.DISCONNECTED)

    def _on_rep(self, connection: Connection) -> None:
        assert connection.peer is not None
        details: dict[str, Any] = {"param": connection.peer, "private_data": connection.peer.private_data}
        if self.managed_qp() is None:
            connection.ask_for_time(at_once=False)
            self.report(CMEventType.CONNECT_RESPONSE, **details)
            return
        try:
            self._modify_qp_rts(None)
        except Refusal as refusal:
            self._modify_qp_err()
            connection.reject()
            self.report_error(CMEventType.CONNECT_ERROR, refusal, **details)
        else:
            connection.confirm()
            self.report(CMEventType.ESTABLISHED, **details)

    def _on_sidr_rep(self, rep: SIDR_REP) -> None:
        assert self.path and self.port  # noqa: PT018
        if rep.status:
            meaning = "nothing listens there" if rep.status == SIDRStatus.UNSUPPORTED else "the peer refused"
            why = f"{meaning} (SIDR status {rep.status}, {name_of(SIDRStatus, rep.status)})"
            self.report(CMEventType.UNREACHABLE, rep.status, why, private_data=rep.private_data)
            return
        try:
            av = self.path.av(self.port)
            self._set_qkey(rep.qkey)
        except Refusal as refusal:
            self.report_error(CMEventType.ADDR_ERROR, refusal)
        else:
            self.report(CMEventType.ESTABLISHED, private_data=rep.private_data, av=av, qp_num=rep.qp_num, qkey=rep.qkey)

    # Multicast

    @rdma_call("join_multicast")
    def join_multicast(self, address: Where, *, send_only: bool = False, context: object = None) -> None:
        """Join a group, like `rdma_join_multicast`, and unless `send_only` attach the id's QP.

        It is valid for a datagram id that is bound to a device or has resolved an address. The outcome is
        MULTICAST_JOIN or MULTICAST_ERROR, and carries `context`. With an SA, a later port event also brings
        MULTICAST_ERROR, with ENETRESET.

        Raises:
            Refusal: It is not a datagram id, or it has already joined the group (EADDRINUSE).
        """
        what, group_address = "join a multicast group", Address.of(address)
        self._require(what, RdmaCMState.ADDR_RESOLVED, RdmaCMState.BOUND)
        port = self._bound_port(what)
        if self.qp_type is not QPType.UD:
            raise Refusal(what, f"{self} is not a datagram id", "use the UDP port space")
        if group_address in self._groups:
            raise Refusal(what, f"{self} has joined {group_address.ip}", "leave it first", errno=errno.EADDRINUSE)
        record = MCMemberRecord(
            mgid=group_address.mgid(self.port_space, self.pkey),
            join_state=JoinState.SEND_ONLY_FULL_MEMBER if send_only else JoinState.FULL_MEMBER,
            qkey=self._set_qkey(),
            pkey=self.pkey,
            **dict.fromkeys(("sl", "flow_label", "traffic_class"), 0),
        )
        group = IDMembership(self, context, attaches=not send_only)
        if port.netdev:
            group.membership = OwnMembership(port.netdev, group_address, record, group.changed)
        else:
            group.membership = self.host.sa.join(record, group.changed, port=port)
        self._groups[group_address] = group
        self._complete(CMEventType.MULTICAST_JOIN)

    def leave_multicast(self, address: Where) -> None:
        """Leave a group, detach the QP and drop the group's unread events, like `rdma_leave_multicast`.

        Raises:
            Refusal: The id has not joined it (EADDRNOTAVAIL).
        """
        group = self._groups.pop(Address.of(address), None)
        if group is None:
            raise Refusal("leave a multicast group", f"{self} has not joined {address!s}", errno=errno.EADDRNOTAVAIL)
        group.leave()

    def _release(self) -> None:
        self._stop_resolving()
        while self._groups:
            self._groups.popitem()[1].leave()
        if self.exchange is not None:
            self.exchange.close()
        if self._listener is not None:
            self._listener.backlog += 1
