"""Lustre's o2iblnd of 2007: connections made on demand, which carry immediate messages under credits.

There is no LNet above it, and so no bulk transfer, but the queues are sized for one as the real ULP's are.
"""

import contextlib
import errno
import struct
from collections import deque
from collections.abc import Iterator
from ipaddress import IPv4Address

from .. import Host, Queue, Refusal, WorkCompletion, rdmacm
from ..errors import check_range
from ..host.pages import Caller
from .channel import describe, queue_sizes
from .connection import CMChannel, Service, check_length
from .kernel import return_code

SERVICE_PORT = 987
_MAGIC, _VERSION = 0x0BE91B91, 0x11
_CONNREQ, _CONNACK, _NOOP, _IMMEDIATE = 0xC0, 0xC1, 0xD0, 0xD1
_NO_RESOURCES, _FATAL = 2, 3
_REJECTIONS = {_NO_RESOURCES: "o2iblnd no resources", _FATAL: "o2iblnd fatal error"}
_CREDITS, _MAX_FRAGMENTS, _MESSAGE_SIZE = 8, 256, 4096
_RECEIVES = 2 * _CREDITS
_NETWORK = 5 << 48  # the upper half of a NID on o2ib0

# Magic, version, type, returned credits, length, checksum, and the NID and incarnation of each end.
_HEADER = struct.Struct("<IHBBIIQQQQ")
_PARAMETERS = struct.pack("<HHI", _CREDITS, _MAX_FRAGMENTS, _MESSAGE_SIZE)
_REJECTION = struct.Struct("<IHB")
MAX_PAYLOAD = _MESSAGE_SIZE - _HEADER.size


class Network(Service):
    """A host's o2ib network. `concurrent_sends`, from 1 to 16, sizes each connection's queues.

    Attributes:
        address: Its IPv4 address.
        refusals: The time and the reason of each connection that it could not build.
    """

    def __init__(self, host: Host, *, concurrent_sends: int = 8) -> None:
        self.concurrent_sends = check_range("load o2iblnd", "concurrent_sends", concurrent_sends, 1, _RECEIVES)
        super().__init__(host, "ko2iblnd", SERVICE_PORT, host.add_process("ib_cm/0", pid=0, in_kernel=True))
        self.refusals: list[tuple[float, Refusal]] = []
        self.arrivals: Queue[tuple[bytes, IPv4Address]] = self.fabric.queue(f"the messages of {self}")
        self.peers: dict[IPv4Address, _LNetConnection] = {}  # the connection that sends to each

    def send(self, payload: bytes, address: IPv4Address | str) -> None:
        """Queue a copy of a message, and block until there is a connection for it. Trying again is up to the caller.

        Raises:
            Refusal: The connection failed or was rejected (EHOSTUNREACH), there are more than 4048 bytes (EMSGSIZE), or
                `address` is not another host's.
            ClosedError: The network is closed.
        """
        what = "send an LNet message"
        peer = self.peer_address(what, address)
        check_length(what, payload, MAX_PAYLOAD)
        with self.entered(what):
            if (connection := self.peers.get(peer)) is None:
                connection = _LNetConnection(self, peer)
                connection.connect()
            connection.submit(bytes(payload))
        connection.setup_done.wait()
        if connection.closed:
            raise Refusal(what, f"{peer}@o2ib {connection.trouble}", errno=errno.EHOSTUNREACH)

    def receive(self, timeout: float | None = None) -> tuple[bytes, IPv4Address]:
        """Block until a message arrives, and return it with its sender's address.

        Raises:
            Timeout: None came within `timeout` seconds.
            ClosedError: The network is closed.
        """
        self.require_open("receive an LNet message")
        return self.arrivals.get(timeout=timeout)

    def log_error(self, function: str, text: str) -> None:
        """Write a LustreError to the kernel log.

        :meta private:
        """
        self.host.log.write(f"LustreError: {self.context.process.pid}:0:(o2iblnd.c:{function}()) {text}")

    def take_request(self, cm_id: rdmacm.CMID, peer: IPv4Address, private_data: bytes) -> None:
        """Accept an incoming connection if its parameters are ours.

        :meta private:
        """
        connection = _LNetConnection(self, peer, cm_id)
        is_request = _HEADER.unpack_from(private_data)[:3] == (_MAGIC, _VERSION, _CONNREQ)
        if is_request and private_data.startswith(_PARAMETERS, _HEADER.size):
            connection.accept(_REJECTION.pack(_MAGIC, _VERSION, _NO_RESOURCES))
        else:
            connection.reject(_REJECTION.pack(_MAGIC, _VERSION, _FATAL))
            connection.close()


class _LNetConnection(CMChannel):
    def __init__(self, network: Network, peer: IPv4Address, cm_id: rdmacm.CMID | None = None) -> None:
        super().__init__(network, peer, cm_id)
        self.conn_param = {"retry_count": 5, "rnr_retry_count": 6, "responder_resources": 0, "initiator_depth": 0}
        self.setup_done = network.fabric.event(f"the connection of {network} to {peer}")
        self.trouble = "was disconnected"
        self._network = network
        self._credits, self._owed = _CREDITS, 0
        self._unsent: deque[bytes] = deque()
        network.peers.setdefault(peer, self)

    def build(self) -> None:
        network, process = self._network, self._network.context.process
        sends = network.concurrent_sends * (_MAX_FRAGMENTS + 1)
        if (memory := network.host.page_allocator) is not None:
            with self._creating("rx pages"):
                caller = Caller(process.name, process.pid, ("kiblnd_alloc_pages", "kiblnd_create_conn"))
                self.held.enter_context(memory.alloc_pages(count=_RECEIVES, caller=caller))
        with self._creating("CQ"):
            cq = self.add_cq(_RECEIVES + sends)
        with self._creating("QP"):
            qp = self.cm_id.create_qp(network.pd, send_cq=cq, **queue_sizes(sends, _RECEIVES))
        self.start(qp, self.add_ring(network.concurrent_sends, _MESSAGE_SIZE), self.add_ring(_RECEIVES, _MESSAGE_SIZE))

    @contextlib.contextmanager
    def _creating(self, part: str) -> Iterator[None]:
        try:
            yield
        except Refusal as refusal:
            self._network.log_error("kiblnd_create_conn", f"Can't create {part}: {return_code(refusal)}")
            self._network.refusals.append((self._network.fabric.now, refusal))
            raise

    def _message(self, kind: int, body: bytes) -> bytes:
        source, destination = (_NETWORK | int(end) for end in (self._network.address, self.peer))
        owed, self._owed = self._owed, 0
        return _HEADER.pack(_MAGIC, _VERSION, kind, owed, _HEADER.size + len(body), 0, source, 0, destination, 0) + body

    def own_private_data(self) -> bytes:
        return self._message(_CONNREQ if self.is_active else _CONNACK, _PARAMETERS)

    def established(self, private_data: bytes) -> None:
        self.setup_done.set()
        self._check_sends()

    def submit(self, payload: bytes) -> None:
        self._unsent.append(payload)
        self._check_sends()

    def _check_sends(self) -> None:
        """The last credit is kept for a message that returns some, so that the two ends cannot both run dry."""
        while self.is_up and self._credits > (not self._owed) and (self._unsent or self._owed >= _CREDITS - 1):
            self._credits -= 1
            self.send(self._message(_IMMEDIATE, self._unsent.popleft()) if self._unsent else self._message(_NOOP, b""))

    def received(self, data: bytes, wc: WorkCompletion) -> None:
        _, _, kind, returned, *_ = _HEADER.unpack_from(data.ljust(_HEADER.size, b"\0"))
        self._credits += returned
        self._owed += 1
        if kind == _IMMEDIATE:
            self._network.arrivals.put((data[_HEADER.size :], self.peer))

    def replenish(self) -> None:
        super().replenish()
        self._check_sends()

    def failed(self, cause: WorkCompletion | Exception) -> None:
        self.trouble = f"failed: {describe(cause)}"
        if isinstance(cause, rdmacm.CMError) and cause.event.type is rdmacm.CMEventType.REJECTED:
            magic, _, why = _REJECTION.unpack_from(cause.event.private_data)
            reason = _REJECTIONS.get(why) if magic == _MAGIC else None
            self.trouble = f"rejected: {reason or f'reason {cause.event.status}'}"
            self._network.log_error("kiblnd_rejected", f"{self.peer}@o2ib {self.trouble}")
        self.close()

    def close(self) -> None:
        if self._network.peers.get(self.peer) is self:
            del self._network.peers[self.peer]
        self.setup_done.set()
        super().close()
