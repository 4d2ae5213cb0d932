"""A channel that rdma_cm connects, and the ULP that listens for and holds such channels."""

import contextlib
import errno
from collections.abc import Callable
from ipaddress import IPv4Address
from typing import Any

from .. import Host, Process, Refusal, rdmacm
from .channel import Channel
from .module import Module

_Event = rdmacm.CMEventType


def check_length(what: str, payload: bytes, room: int) -> None:
    if len(payload) > room:
        raise Refusal(what, f"it has {len(payload)} bytes, and there is room for {room}", errno=errno.EMSGSIZE)


class _Events(rdmacm.EventChannel):
    def __init__(self, process: Process, handler: Callable[[], None]) -> None:
        super().__init__(process)
        self._handler = handler

    def changed(self) -> None:
        if self.events:
            self._handler()


class Service(Module):
    """Listens on one rdma_cm port of the host's address."""

    def __init__(self, host: Host, name: str, service_port: int, process: Process | None = None) -> None:
        super().__init__(host, name, process=process)
        self.address, self.service_port = IPv4Address(host.address), service_port
        self.connections: dict[CMChannel, None] = {}
        with self.loading():
            self.events = self.held.enter_context(_Events(self.context.process, self.work.deferred(self._dispatch)))
            self.close_with_module(self.connections)
            listener = host.rdma_cm.create_id(self.events)
            listener.bind(self.address, service_port)
            listener.listen()

    def _dispatch(self) -> None:
        while event := self.events.take():
            if event.type is _Event.CONNECT_REQUEST:
                assert event.id.remote is not None
                self.take_request(event.id, IPv4Address(event.id.remote.plain_ip), event.private_data)
            elif event.id.context is not None:
                event.id.context.handle_event(event)

    def take_request(self, cm_id: rdmacm.CMID, peer: IPv4Address, private_data: bytes) -> None:
        """Accept or reject an incoming connection.

        :meta private:
        """
        raise NotImplementedError

    def peer_address(self, what: str, address: IPv4Address | str) -> IPv4Address:
        """Return `address`, unless it is not another host's IPv4 address.

        :meta private:
        """
        ip = rdmacm.Address.of(address).ip
        if not isinstance(ip, IPv4Address) or ip == self.address:
            raise Refusal(what, f"{ip} is not another host's IPv4 address", "use the peer's host.address")
        return ip


class CMChannel(Channel):
    """Call connect() or, with the id of a request, accept(). Whatever goes wrong later ends in failed()."""

    conn_param: dict[str, Any]  # keywords of connect and accept

    def __init__(self, service: Service, peer: IPv4Address, cm_id: rdmacm.CMID | None = None) -> None:
        super().__init__(service)
        self.service, self.peer = service, peer
        self.is_up, self.is_active = False, cm_id is None
        self.cm_id = self.held.enter_context(cm_id or service.host.rdma_cm.create_id(service.events))
        self.cm_id.context = self
        service.connections[self] = None

    def build(self) -> None:
        """Make the queues, and start()."""
        raise NotImplementedError

    def own_private_data(self) -> bytes:
        """The private data to connect or accept with."""
        raise NotImplementedError

    def established(self, private_data: bytes) -> None:
        """On the passive side, `private_data` is empty: it came with the request."""

    def connect(self) -> None:
        try:
            self.cm_id.resolve_addr(self.peer, self.service.service_port, source=self.service.address)
        except Refusal as refusal:
            self.failed(refusal)

    def accept(self, private_data: bytes = b"") -> None:
        """Accept or, if that cannot be done, reject with `private_data`."""
        try:
            self.build()
            self.cm_id.accept(self.own_private_data(), **self.conn_param)
        except Refusal as refusal:
            self.reject(private_data)
            self.failed(refusal)

    def reject(self, private_data: bytes = b"") -> None:
        with contextlib.suppress(Refusal):  # the peer may have given up
            self.cm_id.reject(private_data)

    def handle_event(self, event: rdmacm.CMEvent) -> None:
        try:
            if event.type is _Event.ADDR_RESOLVED:
                self.cm_id.resolve_route()
            elif event.type is _Event.ROUTE_RESOLVED:
                self.build()
                self.cm_id.connect(self.own_private_data(), **self.conn_param)
            elif event.type is _Event.ESTABLISHED:
                self.is_up = True
                self.established(event.private_data if self.is_active else b"")
            else:
                raise rdmacm.CMError.instead_of(_Event.ESTABLISHED, event)
        except Refusal as refusal:
            self.failed(refusal)

    def close(self) -> None:
        self.service.connections.pop(self, None)
        self.is_up = False
        super().close()
