"""A host's connection manager: who listens, and which connection a message is for."""

import contextlib
import errno
import itertools

from ..._engine.enums import MTU, GIDType, QPType
from ...device import Port
from ...errors import Refusal, check_function, check_range, check_type
from ...host.closing import ClosesOnExit
from ..directory import ports_of
from ..host import KernelHost
from ..mad import Mad, MadAddress, Method, Record
from ..sa.records import PathRecord, find_pkey
from .connection import Connection
from .exchange import Handler, State
from .messages import DREP, DREQ, REJ, REP, REQ, SIDR_REP, SIDR_REQ, Addressed, Answered, RejectReason, SIDRStatus
from .parameters import CM_RETRIES, RESPONSE_TIMEOUT, ConnParam, NegotiatedParameters, passive_type, path_back
from .sidr import SIDRExchange


def _is_own(port: Port, gid: bytes) -> bool:
    return port.find_gid(gid, GIDType.ROCE_V2) is not None if port.netdev else gid[8:] == port.gid[8:]


class Listener(ClosesOnExit):
    """The registration of a service id, made by `ConnectionManager.listen`. It is a context manager."""

    def __init__(self, cm: "ConnectionManager", key: tuple[int, Port | None], handler: Handler) -> None:
        self.handler = handler
        self._cm, self._key = cm, key

    def close(self) -> None:
        """Stop listening. Existing connections stay, and closing again does nothing."""
        if self._cm.listeners.get(self._key) is self:
            del self._cm.listeners[self._key]


class ConnectionManager:
    """`host.cm`, the kernel's ib_cm. It works in service ids and paths, and never touches a QP.

    No method blocks, and no handler may. A REQ or REP that offers a QP which is still connected is rejected as stale,
    with reason 10, and the old connection is ended.
    """

    def __init__(self, host: KernelHost) -> None:
        self.host = host
        self.listeners: dict[tuple[int, Port | None], Listener] = {}
        self.connections: dict[int, Connection] = {}  # by local id, until timewait ends
        self.lookups: dict[object, SIDRExchange] = {}  # active ones by local id, and passive ones by key
        self._by_remote_id: dict[tuple[int, int], Connection] = {}
        self._by_remote_qp: dict[tuple[int, int], Connection] = {}
        self._random = host.fabric.scheduler.random
        self.comm_ids = itertools.count(self._random.getrandbits(31) + 1)

    def listen(self, service_id: int, handler: Handler, *, port: Port | None = None) -> Listener:
        """Serve a service id on one port, or by default on all, like `ib_cm_listen`.

        For each request, `handler` gets a `Notification` whose `source` is a new `Connection` or `SIDRExchange`. The
        caller must close that in the end.

        Raises:
            Refusal: The service id is already served there (EADDRINUSE), or `port` is another host's.
        """
        what = "listen"
        check_function(what, "handler", handler)
        key = check_range(what, "service_id", service_id, 0, 2**64 - 1), port and self.host.mad.choose(port)
        if key in self.listeners:
            raise Refusal(what, f"{self.host} already serves {service_id:#018x}", errno=errno.EADDRINUSE)
        for served in [port] if port else ports_of(self.host):
            self.host.mad.prepare(served)
        self.listeners[key] = Listener(self, key, handler)
        return self.listeners[key]

    def _new_params(self, port: Port, path: PathRecord, qp_type: QPType) -> NegotiatedParameters:
        return NegotiatedParameters(port, path, qp_type, self._random.getrandbits(24))

    def _source(self, path: PathRecord) -> Port:
        check_type("use a path", "path", path, PathRecord)
        port = self.host.fabric.directory.by_gid(path.sgid)
        if port is None:
            raise Refusal("use a path", f"no port of {self.host} has its sgid", "get one from host.sa.path")
        return self.host.mad.choose(port)

    def connect(
        self,
        path: PathRecord,
        service_id: int,
        offer: ConnParam,
        handler: Handler,
        *,
        qp_type: QPType = QPType.RC,
        response_timeout: int = RESPONSE_TIMEOUT,
        retries: int = CM_RETRIES,
    ) -> Connection:
        """Send a REQ, like `ib_send_cm_req`, and return the connection in REQ_SENT.

        Args:
            path: A path from a port of this host, as `host.sa.path` gives.
            service_id: What the peer listens on.
            offer: This end's QP number and parameters, with up to 92 bytes of private data.
            handler: Gets each `Notification`.
            qp_type: RC, UC or XRC_SEND.
            response_timeout: A time code for how long either end waits for an answer. The default is 4 s.
            retries: How often a message is repeated, up to 15.

        Raises:
            Refusal: The path does not start at this host, its port is not in the path's partition, the QP type is
                another, or a value does not fit into the REQ.
        """
        check_type("send a REQ", "offer", offer, ConnParam)
        check_function("send a REQ", "handler", handler)
        params = self._new_params(self._source(path), path, qp_type)
        connection = Connection(self, params, handler)
        connection.start(params.request(service_id, offer, response_timeout, retries))
        self.connections[connection.local_id] = connection
        return connection

    def look_up(self, path: PathRecord, service_id: int, handler: Handler, private_data: bytes = b"") -> SIDRExchange:
        """Ask a datagram service for its QP number and Q_Key, like `ib_send_cm_sidr_req`.

        The listener calls `source.answer(qp_num, qkey)`. `handler` gets REP_RECEIVED or REQ_UNANSWERED.

        Raises:
            Refusal: The path is unusable, as for `connect`, or there are more than 216 bytes of private data.
        """
        check_function("send a SIDR_REQ", "handler", handler)
        params = self._new_params(self._source(path), path, QPType.UD)
        lookup = SIDRExchange(self, params.port, params.mad_address, handler)
        lookup.start(SIDR_REQ(pkey=path.pkey, service_id=service_id, private_data=private_data))
        self.lookups[lookup.local_id] = lookup
        return lookup

    def send(self, port: Port, message: Record, to: MadAddress, tid: int) -> None:
        """Send one message, once.

        :meta private:
        """
        mad = Mad.of(Method.SEND, message)
        mad.tid = tid
        if port in self.host.mad.ports:
            self.host.mad.ports[port].post(mad, to)

    # The tables

    def record_peer(self, connection: Connection) -> None:
        """Index a connection by its peer's communication id and QP.

        :meta private:
        """
        assert connection.peer is not None
        self._by_remote_id[connection.remote_guid, connection.remote_id] = connection
        self._by_remote_qp[connection.remote_guid, connection.peer.qp_num] = connection

    def release_qp(self, connection: Connection) -> None:
        """Let the peer use its QP for another connection.

        :meta private:
        """
        key = connection.remote_guid, connection.peer.qp_num if connection.peer else 0
        if self._by_remote_qp.get(key) is connection:
            del self._by_remote_qp[key]

    def forget(self, connection: Connection) -> None:
        """Remove a connection from every table.

        :meta private:
        """
        self.release_qp(connection)
        self.connections.pop(connection.local_id, None)
        if self._by_remote_id.get(key := (connection.remote_guid, connection.remote_id)) is connection:
            del self._by_remote_id[key]

    def forget_sidr(self, lookup: SIDRExchange) -> None:
        """Remove a SIDR exchange from the table.

        :meta private:
        """
        for key in (lookup.local_id, lookup.key):
            if self.lookups.get(key) is lookup:
                del self.lookups[key]

    # What arrives

    def receive(self, port: Port, mad: Mad) -> None:
        """Pass an arriving MAD to its connection or listener.

        :meta private:
        """
        if mad.method != Method.SEND or mad.class_version != 2 or mad.layout is None:
            return
        match message := mad.read(mad.layout):
            case REQ():
                self._on_req(port, mad, message)
            case REP():
                self._on_rep(port, mad, message)
            case SIDR_REQ():
                self._on_sidr_req(port, mad, message)
            case SIDR_REP() if message.request_id in self.lookups:
                self.lookups[message.request_id].on_rep(message)
            case Addressed():
                if connection := self._find_connection(message):
                    connection.on_message(message, mad.tid)
                elif isinstance(message, DREQ):
                    drep = DREP(local_comm_id=message.remote_comm_id, remote_comm_id=message.local_comm_id)
                    self._respond(port, mad, drep)

    def _find_connection(self, message: Addressed) -> Connection | None:
        if isinstance(message, REJ) and message.reason == RejectReason.TIMEOUT and message.info_length >= 8:
            return self._by_remote_id.get((int.from_bytes(message.info[:8]), message.local_comm_id))
        connection = self.connections.get(message.remote_comm_id)
        return connection if connection and connection.remote_id in (0, message.local_comm_id) else None

    def _respond(self, port: Port, mad: Mad, message: Record) -> None:
        assert mad.sender is not None
        self.send(port, message, mad.sender, mad.tid)

    def _refuse(self, port: Port, mad: Mad, message: REQ | REP, reason: RejectReason) -> None:
        answers, own_id = (Answered.REP, message.remote_comm_id) if isinstance(message, REP) else (Answered.REQ, 0)
        rej = REJ(local_comm_id=own_id, remote_comm_id=message.local_comm_id, answers=answers, reason=reason)
        self._respond(port, mad, rej)

    def _is_stale(self, guid: int, qp_num: int) -> bool:
        """A peer that offers a QP that is still connected here has lost that connection, so end it."""
        old = self._by_remote_qp.get((guid, qp_num))
        if old is not None and old.state is State.ESTABLISHED:
            with contextlib.suppress(Refusal):
                old.disconnect()
        return old is not None

    def _listener(self, port: Port, service_id: int) -> Listener | None:
        return self.listeners.get((service_id, port)) or self.listeners.get((service_id, None))

    def _on_req(self, port: Port, mad: Mad, req: REQ) -> None:
        if known := self._by_remote_id.get((req.ca_guid, req.local_comm_id)):
            known.on_repeated_req()
            return
        listener, qp_type = self._listener(port, req.service_id), passive_type(req)
        if self._is_stale(req.ca_guid, req.qp_num):
            reason = RejectReason.STALE_CONNECTION
        elif listener is None:
            reason = RejectReason.INVALID_SERVICE_ID
        elif qp_type is None:
            reason = RejectReason.INVALID_TRANSPORT_TYPE
        elif not MTU.MTU_256 <= req.mtu <= MTU.MTU_4096:
            reason = RejectReason.INVALID_MTU
        elif not _is_own(port, req.remote_gid) or find_pkey(port, req.pkey) is None:
            reason = RejectReason.INVALID_GID
        else:
            connection = Connection(self, self._new_params(port, path_back(req), qp_type), listener.handler)
            self.connections[connection.local_id] = connection
            connection.on_req(req, mad.tid)
            return
        self._refuse(port, mad, req, reason)

    def _on_rep(self, port: Port, mad: Mad, rep: REP) -> None:
        if connection := self._find_connection(rep):
            if connection.state is State.REQ_SENT and self._is_stale(rep.ca_guid, connection.params.peer_qp_num(rep)):
                self._refuse(port, mad, rep, RejectReason.STALE_CONNECTION)
            else:
                connection.on_rep(rep)

    def _on_sidr_req(self, port: Port, mad: Mad, req: SIDR_REQ) -> None:
        assert mad.sender is not None
        listener = self._listener(port, req.service_id)
        if listener is None:
            rep = SIDR_REP(request_id=req.request_id, service_id=req.service_id, status=SIDRStatus.UNSUPPORTED)
            self._respond(port, mad, rep)
            return
        lookup = SIDRExchange(self, port, mad.sender, listener.handler)
        lookup.remote_id = req.request_id
        if self.lookups.setdefault(lookup.key, lookup) is lookup:
            lookup.on_req(req, mad.tid)
