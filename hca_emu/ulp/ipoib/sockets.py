"""What programs use: UDP sockets and ping."""

import errno
import math
from collections import deque
from ipaddress import IPv4Address
from typing import TYPE_CHECKING

from ... import ClosedError, ExhaustedError, Refusal, Timeout
from ...core.rdmacm.addresses import EPHEMERAL_PORTS
from ...errors import InputError, check_range
from ...host.closing import ClosesOnExit
from .inet import check_size, ip_address
from .packets import ECHO_REQUEST, UDP, Echo, Protocol

if TYPE_CHECKING:
    from .interface import Interface

_LONGEST_PING = 0xFFFF  # a sequence number for each second
_RECEIVE_BUFFER = 16 << 20


def ping(interface: "Interface", address: IPv4Address | str, size: int, timeout: float) -> float:
    ip, inet, fabric = ip_address("ping", address), interface.inet, interface.fabric
    what = f"ping {ip}"
    check_size(what, check_range(what, "size", size, 0, 1 << 62), Echo.size)
    if not 0 < timeout <= _LONGEST_PING:
        raise InputError(f"timeout must be above 0 and at most {_LONGEST_PING} seconds, not {timeout}")
    data, identifier = (bytes(range(256)) * (size // 256 + 1))[:size], inet.next_number()
    sent_ns: dict[int, int] = {}
    round_trips: list[float] = []
    answered = fabric.event(f"a reply from {ip}")

    def take_reply(sequence: int, echoed: bytes) -> None:
        if sequence in sent_ns and echoed == data:
            round_trips.append((fabric.now_ns - sent_ns[sequence]) / 1e9)
            answered.set()

    inet.pings[identifier] = take_reply
    try:
        for second in range(math.ceil(timeout)):
            with interface.entered(what):
                inet.require_route(what, ip)
                sent_ns[second + 1] = fabric.now_ns
                inet.send(
                    ip, Protocol.ICMP, Echo(type=ECHO_REQUEST, identifier=identifier, sequence=second + 1).seal(data)
                )
            if interface.wait(answered, min(1, timeout - second)):
                return round_trips[0]
    finally:
        del inet.pings[identifier]
    raise Timeout(f"{interface} had no reply from {ip} in {timeout:g} s: {interface.trouble(ip)}.")


class UDPSocket(ClosesOnExit):
    """A UDP socket, made by `Interface.udp`. After `close`, sending, receiving and joining raise `ClosedError`.

    Attributes:
        port: Its port number.
        dropped: How many datagrams were dropped because 16 MiB were unread.
    """

    def __init__(self, interface: "Interface", port: int) -> None:
        what, taken = "open a UDP socket", interface.inet.sockets
        if check_range(what, "port", port, 0, 0xFFFF) in taken:
            raise Refusal(what, f"port {port} of {interface} is in use", "use another", errno=errno.EADDRINUSE)
        self.port = port or next((number for number in EPHEMERAL_PORTS if number not in taken), 0)
        if not self.port:
            raise ExhaustedError(what, f"{interface} has no free port", "close some", errno=errno.EADDRNOTAVAIL)
        self.groups: set[IPv4Address] = set()
        self.closed = False
        self.dropped = self._unread_bytes = 0
        self._interface = interface
        self._unread: deque[tuple[bytes, tuple[str, int]]] = deque()
        self._readable = interface.fabric.event(f"a datagram's arrival at {self}")
        taken[self.port] = self

    def __repr__(self) -> str:
        return f"UDP port {self.port} on {self._interface}"

    def _require_open(self, what: str) -> None:
        if self.closed:
            raise ClosedError(f"cannot {what}: the socket is closed")

    def sendto(self, data: bytes | bytearray | memoryview, address: tuple[IPv4Address | str, int]) -> None:
        """Send a copy of `data` to a unicast, broadcast or multicast address and port.

        It blocks only while the send queue is full. As ever with UDP, the datagram may be lost.

        Raises:
            Refusal: There are more than 65,507 bytes (EMSGSIZE), the interface is down (ENETDOWN), or the address is
                outside its network (ENETUNREACH).
        """
        what, interface = "send a datagram", self._interface
        if not isinstance(address, tuple) or len(address) != 2:
            raise TypeError(f"cannot {what}: the address must be a pair of an IP address and a port, not {address!r}")
        ip, payload = ip_address(what, address[0]), bytes(memoryview(data))
        header = UDP(source_port=self.port, destination_port=check_range(what, "port", address[1], 1, 0xFFFF))
        check_size(what, len(payload), UDP.size)
        with interface.entered(what):
            self._require_open(what)
            interface.inet.require_route(what, ip)
            interface.inet.send(ip, Protocol.UDP, header.seal(interface.ip, ip, payload))
        interface.wait_for_room()

    def recvfrom(self, timeout: float | None = None) -> tuple[bytes, tuple[str, int]]:
        """Block until there is a datagram, and return it with its sender's address and port.

        Raises:
            Timeout: None came within `timeout` seconds.
        """
        while not self._unread:
            self._require_open("receive a datagram")
            self._readable.clear()
            self._readable.wait(timeout)
        self._unread_bytes -= len(self._unread[0][0])
        return self._unread.popleft()

    @property
    def pending(self) -> int:
        """How many datagrams are unread."""
        return len(self._unread)

    def deliver(self, data: bytes, sender: tuple[str, int]) -> None:
        """Queue a datagram that has arrived.

        :meta private:
        """
        if self._unread_bytes + len(data) > _RECEIVE_BUFFER:
            self.dropped += 1
            return
        self._unread_bytes += len(data)
        self._unread.append((data, sender))
        self._readable.set()

    def join(self, group: IPv4Address | str) -> None:
        """Receive an IP multicast group. The interface joins it in the background, and keeps trying.

        Raises:
            Refusal: `group` is not a multicast address.
        """
        what = "join a multicast group"
        if not (ip := ip_address(what, group)).is_multicast:
            raise Refusal(what, f"{ip} is not a multicast address", "use one from 224.0.0.0 to 239.255.255.255")
        with self._interface.entered(what):
            self._require_open(what)
            if ip not in self.groups:
                self.groups.add(ip)
                self._interface.listen_to(ip, +1)

    def shut(self) -> None:
        """Close it, for a caller that holds the interface's lock.

        :meta private:
        """
        if not self.closed:
            self.closed = True
            del self._interface.inet.sockets[self.port]
            for ip in sorted(self.groups):
                self._interface.listen_to(ip, -1)
            self._unread.clear()
            self._readable.set()

    def close(self) -> None:
        """Leave its groups, drop what is unread and free its port. Closing again does nothing."""
        with self._interface.work.lock:
            self.shut()
