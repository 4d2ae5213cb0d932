"""The module, and its sockets."""

import errno
from collections import deque
from collections.abc import Sequence
from ipaddress import IPv4Address

from ... import ClosedError, Host, Refusal, WorkCompletion, rdmacm
from ...errors import check_range
from ...host.closing import ClosesOnExit
from ..connection import Service, check_length
from ..kernel import system_call
from .memory import Fragments, Regions
from .peer import FRAGMENT_SIZE, RDMA, Peer

SERVICE_PORT = 18634
SocketAddress = tuple[IPv4Address, int]


class Transport(Service):
    """RDS on one host.

    Args:
        host: Its host.
        fmr_pool_size: The most FMRs that it allocates.
        receive_slots: The size of each connection's receive ring.
        refills_in_worker: Whether a worker refills that ring, instead of the interrupt.

    Attributes:
        address: Its IPv4 address.
        resets: The cause of each lost connection.
        discarded: How many messages were not resent after a reconnect, because they carried an RDMA.
    """

    def __init__(
        self, host: Host, *, fmr_pool_size: int = 32768, receive_slots: int = 1024, refills_in_worker: bool = True
    ) -> None:
        check_range("load RDS", "fmr_pool_size", fmr_pool_size, 1, 1 << 31)
        self.receive_slots = check_range("load RDS", "receive_slots", receive_slots, 1, 1 << 16)
        super().__init__(host, "RDS/IB", SERVICE_PORT)
        self.refills_in_worker = refills_in_worker
        self.fragments, self.regions = Fragments(host), Regions(self.pd, fmr_pool_size)
        self.resets: list[WorkCompletion | Exception] = []
        self.discarded = 0
        self.sockets: dict[int, Socket] = {}
        self._peers: dict[IPv4Address, Peer] = {}
        self.held.callback(self._unload)

    def _unload(self) -> None:
        for socket in list(self.sockets.values()):
            socket.close()
        for peer in self._peers.values():
            peer.close()
        self.fragments.close()

    def bind(self, port: int, command: str = "python") -> "Socket":
        """Open a socket on a port. `command` is the program's name, for the kernel log.

        Raises:
            Refusal: The port is in use (EADDRINUSE).
            ClosedError: The transport is closed.
        """
        what = "bind an RDS socket"
        self.require_open(what)
        if check_range(what, "port", port, 1, 0xFFFF) in self.sockets:
            raise Refusal(what, f"port {port} of {self.host} is in use", "use another", errno=errno.EADDRINUSE)
        self.sockets[port] = Socket(self, port, command)
        return self.sockets[port]

    def peer(self, address: IPv4Address) -> Peer:
        """Return the state that is kept for another host.

        :meta private:
        """
        return self._peers.get(address) or self._peers.setdefault(address, Peer(self, address))

    def take_request(self, cm_id: rdmacm.CMID, peer: IPv4Address, private_data: bytes) -> None:
        """Pass an incoming connection to its peer.

        :meta private:
        """
        self.peer(peer).take_request(cm_id, private_data)

    def deliver(self, payload: bytes, sender: SocketAddress, port: int) -> bool:
        """Queue a message on the port's socket, and say whether there is one.

        :meta private:
        """
        if socket := self.sockets.get(port):
            socket.unread.append((payload, sender))
            socket.readable.set()
        return socket is not None


class Socket(ClosesOnExit):
    """An RDS socket, made by `Transport.bind`. After `close`, its calls raise `ClosedError`.

    Messages from one socket to another arrive once and in order, unless they carry an RDMA over a reconnect.
    """

    def __init__(self, transport: Transport, port: int, command: str) -> None:
        self.transport, self.port = transport, port
        self.closed = False
        self.unread: deque[tuple[bytes, SocketAddress]] = deque()
        self.readable = transport.fabric.event(f"a message's arrival at RDS port {port} of {transport.host}")
        self._command = command

    def _require_open(self, what: str) -> None:
        if self.closed:
            raise ClosedError(f"cannot {what}: the socket is closed")

    def sendmsg(self, payload: bytes, address: tuple[IPv4Address | str, int], rdma: RDMA | None = None) -> None:
        """Queue a copy of a message without blocking. The connection is made, and made again, in the background.

        The local memory of `rdma` is not copied, and must stay mapped until that has been done.

        Raises:
            Refusal: There are more than 4096 bytes (EMSGSIZE), or the address is not another host's.
        """
        what, transport = "send an RDS message", self.transport
        self._require_open(what)
        peer, port = transport.peer_address(what, address[0]), check_range(what, "port", address[1], 1, 0xFFFF)
        check_length(what, payload, FRAGMENT_SIZE)
        with transport.entered(what):
            transport.peer(peer).submit(self.port, port, bytes(payload), rdma)

    def wait(self, timeout: float | None = None) -> None:
        """Block until there is something to read.

        Raises:
            Timeout: Nothing came within `timeout` seconds.
        """
        while not self.unread:
            self._require_open("receive an RDS message")
            self.readable.clear()
            self.readable.wait(timeout)

    def recvmsg(self, timeout: float | None = None) -> tuple[bytes, SocketAddress]:
        """Block until there is a message, and return it with its sender's address and port.

        Raises:
            Timeout: None came within `timeout` seconds.
        """
        self.wait(timeout)
        self.transport.fragments.give_back(1)
        return self.unread.popleft()

    def get_mr(self, pages: Sequence[int]) -> int:
        """Register up to 256 bus pages for one RDMA by a peer, and return the rkey.

        The peer can read and write them until the message that follows its RDMA arrives.

        Raises:
            ExhaustedError: Every FMR of the pool is in use (EAGAIN), or the device has no room for another.
            Oops: The driver crashed in mapping the FMR.
        """
        transport = self.transport
        self._require_open("lend a buffer")
        with transport.entered("lend a buffer"):
            return system_call(transport.host, self._command, lambda: transport.regions.rds_ib_get_mr(pages))

    def close(self) -> None:
        """Drop what is unread, and free the port. Closing again does nothing."""
        if not self.closed:
            self.closed = True
            del self.transport.sockets[self.port]
            self.transport.fragments.give_back(len(self.unread))
            self.unread.clear()
            self.readable.set()
