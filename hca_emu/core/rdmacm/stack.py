"""A host's rdma_cm: its port numbers, its listeners, and the short ways to a connection."""

import contextlib
import errno
import ipaddress
import os
import sys
import traceback
from typing import Any

from ..._engine.enums import EventType, PortState, QPType
from ...device import Device, Port
from ...device.gids import gid_of
from ...errors import ExhaustedError, Refusal, check_type
from ...host import Process
from ...trace.callsites import is_users
from ..cm import Connection, Listener, Notification, RejectReason, SIDRStatus
from ..directory import ports_of
from ..host import KernelHost
from .addresses import EPHEMERAL_PORTS, IP, Address, IPHeader, PortSpace, service_id
from .calls import rdma_call
from .endpoint import RdmaCMState, Where
from .events import EventChannel
from .id import CMID

_DEFAULT_TYPES = {PortSpace.TCP: QPType.RC, PortSpace.UDP: QPType.UD, PortSpace.IPOIB: QPType.UD}


def _is_af_only(cm_id: CMID, address: Address) -> bool:
    return address.ip.version == 4 if cm_id.options.af_only is None else cm_id.options.af_only


def _overlap(one: CMID, address: Address, other: CMID) -> bool:
    assert other.local is not None
    if _is_af_only(one, address) and _is_af_only(other, other.local) and address.ip.version != other.local.ip.version:
        return False
    return address.is_any or other.local.is_any or address.plain_ip == other.local.plain_ip


def _is_called_by_user() -> bool:
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
    return is_users(next(file for file in files if os.path.dirname(file) != os.path.dirname(__file__)))


class RdmaCM:
    """`host.rdma_cm`, which makes ids and event channels. The caller closes each id that it is given."""

    def __init__(self, host: KernelHost) -> None:
        self.host = host
        self.ids: dict[CMID, None] = {}
        self._directory = host.fabric.directory
        self._bound: dict[int, list[CMID]] = {}  # by service id
        self._services: dict[int, Listener] = {}
        host.mad.observers.append(self._observe)

    def create_event_channel(self, process: Process | None = None) -> EventChannel:
        """Make a channel, like `rdma_create_event_channel`. It and its ids close with `process`."""
        return EventChannel(self.host.own_process("create an event channel", process))

    def check_channel(self, what: str, channel: EventChannel | None) -> None:
        """Refuse a channel that this host's ids cannot use.

        :meta private:
        """
        if channel is None:
            return
        check_type(what, "channel", channel, EventChannel)
        if channel.closed or channel.process.host is not self.host:
            raise Refusal(what, "the channel is closed" if channel.closed else f"the channel is not on {self.host}")

    @rdma_call("create_id")
    def create_id(
        self,
        channel: EventChannel | None = None,
        space: PortSpace = PortSpace.TCP,
        *,
        qp_type: QPType | None = None,
        process: Process | None = None,
    ) -> CMID:
        """Make an id, like `rdma_create_id`.

        Args:
            channel: Where its events go. Without one, its calls block.
            space: Its port space.
            qp_type: The default is the port space's. In the IB port space, a listener with none takes every type.
            process: The owner of an id that has no channel.

        Raises:
            Refusal: The channel is closed, or is on another host.
        """
        self.check_channel("create an id", channel)
        space = PortSpace(space)
        cm_id = CMID(self, channel or self.create_event_channel(process), space, qp_type or _DEFAULT_TYPES.get(space))
        cm_id.blocking, locate = channel is None, self.host.fabric.registry.locate
        cm_id.origin = locate and locate()
        cm_id.is_users = cm_id.is_users or _is_called_by_user()
        return cm_id

    def listen(
        self,
        port: int,
        address: Where | None = None,
        *,
        space: PortSpace = PortSpace.TCP,
        process: Process | None = None,
    ) -> CMID:
        """Return a blocking id that listens, by default on all IPv4 and IPv6 addresses.

        Its `get_request` waits for a peer.

        Raises:
            Refusal: The port is taken, or the address is not this host's, as for `CMID.bind`.
        """
        with contextlib.ExitStack() as undo:
            cm_id = undo.enter_context(self.create_id(space=space, process=process))
            if address is None:
                cm_id.set_option(af_only=False)
            cm_id.bind("0.0.0.0" if address is None else address, port)
            cm_id.listen()
            undo.pop_all()
        return cm_id

    def resolve(
        self,
        address: Where,
        port: int,
        *,
        space: PortSpace = PortSpace.TCP,
        process: Process | None = None,
        **qp_keywords: Any,
    ) -> CMID:
        """Block until a new id has a route and a QP, and return it, so that you can post receives before `connect`.

        Keywords are those of `CMID.create_qp`. After a failure nothing stays open.

        Raises:
            CMError: The address or the route could not be resolved.
            Refusal: The QP could not be created.
        """
        with contextlib.ExitStack() as undo:
            cm_id = undo.enter_context(self.create_id(space=space, process=process))
            cm_id.resolve_addr(address, port)
            cm_id.resolve_route()
            cm_id.create_qp(**qp_keywords)
            undo.pop_all()
        return cm_id

    def connect(self, address: Where, port: int, private_data: bytes = b"", **keywords: Any) -> CMID:
        """Call `resolve` with these keywords, connect, and return the blocking id.

        The peer's private data is in the id's `event`. After a failure nothing stays open.

        Raises:
            CMError: Resolving failed, or the peer rejected the request or did not answer.
            Refusal: The QP could not be created, or the private data is too long, as for `CMID.connect`.
        """
        with contextlib.ExitStack() as undo:
            cm_id = undo.enter_context(self.resolve(address, port, **keywords))
            cm_id.connect(private_data)
            undo.pop_all()
        return cm_id

    # Addresses

    def _port_at(self, address: Address) -> Port | None:
        ip = address.plain_ip
        if isinstance(ip, ipaddress.IPv4Address):
            return self._directory.by_address(ip)
        return self._directory.by_gid(ip.packed)

    def own_port(self, address: Address) -> Port:
        """Return the local port that has an address.

        :meta private:
        """
        port = self.route(None, address)[0] if address.is_any else self._port_at(address)
        if port is None or port not in ports_of(self.host):
            why, fix = f"it is not an address of {self.host}", f"use {self.host.address} or a wildcard"
            raise Refusal(f"bind to {address.ip}", why, fix, errno=errno.EADDRNOTAVAIL)
        return port

    def route(self, bound: Port | None, remote: Address) -> tuple[Port, Port | None]:
        """Return the local port for a destination, and the port that has that address. For a group they are the same.

        :meta private:
        """
        ports, peer = ports_of(self.host), self._port_at(remote)
        if not ports:
            raise Refusal(f"reach {remote.ip}", f"{self.host} has no device", errno=errno.ENODEV)
        active = next((port for port in ports if port.state is PortState.ACTIVE), ports[0])
        port = bound or (peer if peer is not None and peer in ports else active)
        return port, port if remote.is_any or remote.plain_ip.is_multicast else peer

    def source_ip(self, port: Port, remote: Address) -> IP:
        """Return the address from which a port reaches `remote`. An InfiniBand port's IPv6 address is its GID.

        :meta private:
        """
        if remote.is_any and not remote.is_gid:
            loopback = "127.0.0.1" if remote.ip.version == 4 else "::1"
            return remote.ip if int(remote.ip) else ipaddress.ip_address(loopback)
        if port.netdev:
            source = ipaddress.IPv6Address(port.netdev.source_gid(gid_of(remote.ip)))
            return source.ipv4_mapped or source if remote.ip.version == 4 else source
        if remote.plain_ip.version == 6:
            return ipaddress.IPv6Address(port.gid)
        own = self._directory.address(self.host, port)
        return own if remote.ip.version == 4 else ipaddress.IPv6Address(f"::ffff:{own}")

    # Port numbers

    def claim(self, cm_id: CMID, address: Address) -> Address:
        """Reserve a port number for an id, like `cma_get_port`.

        :meta private:
        """
        if not address.port:
            start = self.host.fabric.scheduler.random.randrange(len(EPHEMERAL_PORTS))
            ports = (EPHEMERAL_PORTS[start - step] for step in range(len(EPHEMERAL_PORTS)))
            port = next((port for port in ports if service_id(cm_id.port_space, port) not in self._bound), None)
            if port is None:
                raise ExhaustedError(
                    "bind", f"{self.host} has no free port number", "close some ids", errno=errno.EADDRNOTAVAIL
                )
            address = address._replace(port=port)
        self._check_free("bind", cm_id, address, shared=cm_id.options.reuse_address)
        self._bound.setdefault(service_id(cm_id.port_space, address.port), []).append(cm_id)
        return address

    def _check_free(self, what: str, cm_id: CMID, address: Address, *, shared: bool) -> None:
        for other in self._bound.get(service_id(cm_id.port_space, address.port), ()):
            shares = shared and other.options.reuse_address and other.state is not RdmaCMState.LISTEN
            if other is not cm_id and not shares and _overlap(cm_id, address, other):
                assert other.local is not None
                code = errno.EADDRNOTAVAIL if address.is_any or other.local.is_any else errno.EADDRINUSE  # as in Linux
                raise Refusal(f"{what} at {address}", f"{other} holds that port", "use another", errno=code)

    def release(self, cm_id: CMID) -> None:
        """Forget an id, and free its port number.

        :meta private:
        """
        del self.ids[cm_id]
        service = service_id(cm_id.port_space, cm_id.local.port if cm_id.local else 0)
        holders = self._bound.get(service, [])
        if cm_id in holders:
            holders.remove(cm_id)
            if not holders:
                del self._bound[service]
            if service in self._services and not any(holder.state is RdmaCMState.LISTEN for holder in holders):
                self._services.pop(service).close()

    # Requests

    def start_listening(self, cm_id: CMID) -> None:
        """Have the CM pass on the requests for an id's port number.

        :meta private:
        """
        assert cm_id.local is not None
        self._check_free("listen", cm_id, cm_id.local, shared=False)
        service = service_id(cm_id.port_space, cm_id.local.port)
        if service not in self._services:
            self._services[service] = self.host.cm.listen(service, self._on_request)

    def _on_request(self, request: Notification) -> None:
        exchange, message = request.source, request.message
        qp_type = exchange.params.qp_type if isinstance(exchange, Connection) else QPType.UD
        for listener in self._bound[message.service_id]:
            on_this_port = listener.port is exchange.port or (listener.local and listener.local.is_any)
            if listener.state is RdmaCMState.LISTEN and on_this_port and self._offer(listener, qp_type, request):
                return
        if isinstance(exchange, Connection):
            exchange.reject(RejectReason.INVALID_SERVICE_ID)
        else:
            exchange.answer(status=SIDRStatus.UNSUPPORTED)

    def _offer(self, listener: CMID, qp_type: QPType, request: Notification) -> bool:
        bound, exchange, data = listener.local, request.source, request.message.private_data
        assert bound is not None
        if listener.qp_type not in (None, qp_type):
            return False
        if bound.is_gid:
            dgid = exchange.params.path.dgid if isinstance(exchange, Connection) else bytes(16)
            listener.take_request(request, Address.of(exchange.port.gid, bound.port), Address.of(dgid), data)
            return True
        ends = IPHeader.unpack(data).ends(bound.port)
        if ends is None or (_is_af_only(listener, bound) and ends[1].ip.version != bound.ip.version):
            return False
        if not (bound.is_any or ends[1].is_any or ends[1].plain_ip == bound.plain_ip):
            return False
        listener.take_request(request, ends[1], ends[0], data[IPHeader.size :])
        return True

    def _observe(self, event: EventType, element: Port | Device) -> None:
        if event is EventType.DEVICE_FATAL:
            for cm_id in [cm_id for cm_id in self.ids if cm_id.device is element]:
                cm_id.on_device_removal()
