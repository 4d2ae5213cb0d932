"""One side of an rds-stress run. Each task keeps `depth` requests outstanding to each of the other side's tasks."""

import contextlib
import dataclasses
from collections import deque
from ipaddress import IPv4Address

from ... import ExhaustedError, Opcode, Queue
from ...core.mad import Bits, Record
from .peer import RDMA
from .transport import Socket, Transport

_FIRST_PORT = 4001
_REQUEST, _ACK = 1, 2
_READ, _WRITE = 1, 2
_REQUEST_SIZE = 1024
_PLAIN_MESSAGES = 11  # to each task, before requests begin to ask for RDMA
_WAKE_UP = 100e-6  # seconds from a message's arrival until its task has a CPU
_LINGER = 0.1  # for the last RDMAs, which still use the buffers
_RECEIVE_TIMEOUT = 30


class BogusHeader(Exception):
    """A message was not the next one. The text is the program's output."""

    def __init__(self, expected: "StressHeader", got: "StressHeader") -> None:
        lines = ["An incoming message had a header which", "didn't contain the fields we expected:"]
        lines.append(f"{'member':>10} {'expected':>15} eq {'got':>15}")
        for name in _CHECKED:
            ours, theirs = (str(_shown(header, name)) for header in (expected, got))
            lines.append(f"{name:>10} {ours:>15} {' =' if ours == theirs else '!='} {theirs:>15}")
        lines.append(f"header from {_shown(expected, 'from_addr')}:{expected.from_port} to id {expected.to_port} bogus")
        super().__init__("\n".join(lines))
        self.expected, self.got = expected, got


class StressHeader(Record):
    seq = Bits(32)  # counts requests and acks alike
    from_addr = Bits(32)
    to_addr = Bits(32)
    from_port = Bits(16)
    to_port = Bits(16)
    index = Bits(16)  # the request's slot
    op = Bits(8)
    rdma_op = Bits(8)
    rdma_key = Bits(32)


_CHECKED = ("seq", "from_addr", "from_port", "to_addr", "to_port", "index", "op")


def _shown(header: StressHeader, name: str) -> object:
    return IPv4Address(getattr(header, name)) if name.endswith("addr") else getattr(header, name)


@dataclasses.dataclass
class _Partner:
    """One task's counts for one task of the other side."""

    port: int
    next_rdma: int
    sent: int = 0
    received: int = 0
    requests_sent: int = 0
    requests_received: int = 0
    unanswered: deque[StressHeader] = dataclasses.field(default_factory=deque)

    @property
    def acks_received(self) -> int:
        return self.received - self.requests_received


@dataclasses.dataclass
class Stress:
    """One side of an rds-stress run against the host at `peer`.

    Attributes:
        tasks: How many tasks each side has.
        depth: How many requests are outstanding between two tasks.
        requests: How many requests each task sends to each of the other side's.
        rdma_size: The bytes of RDMA for each request, or 0 for none.
        fence: Whether the message after a READ waits for it.
        unlent: How many requests went without RDMA because RDS had no FMR for them.
    """

    transport: Transport
    peer: IPv4Address
    tasks: int = 8
    depth: int = 4
    requests: int = 16
    rdma_size: int = 0
    fence: bool = True
    unlent: int = 0

    def run(self, start_delay: float = 0) -> None:
        """Block until every request is answered. The first task to fail ends the others, and its error is raised.

        Raises:
            BogusHeader: A message was not the next one.
            Timeout: A task heard nothing for 30 s.
            Oops: The driver crashed in mapping an FMR.
        """
        fabric = self.transport.fabric
        ended: Queue[Exception | None] = fabric.queue("the tasks of rds-stress")

        def work(socket: Socket, buffer: list[int]) -> None:
            try:
                fabric.sleep(start_delay)
                self._exchange(socket, buffer)
                ended.put(None)
            except Exception as error:
                ended.put(error)

        with contextlib.ExitStack() as held:
            for port in range(_FIRST_PORT, _FIRST_PORT + self.tasks):
                socket = held.enter_context(self.transport.bind(port, "rds-stress"))
                buffer = held.enter_context(self.transport.device.dma_map(bytearray(self.rdma_size or 1)))
                held.callback(fabric.spawn(work, socket, buffer.pages, name=f"rds-stress {port}").cancel)
            for _ in range(self.tasks):
                if error := ended.get():
                    raise error
            fabric.sleep(_LINGER)

    def _exchange(self, socket: Socket, pages: list[int]) -> None:
        partners = [_Partner(_FIRST_PORT + index, _READ if index % 2 else _WRITE) for index in range(self.tasks)]
        while True:
            while socket.unread:
                data, (_, port) = socket.recvmsg()
                self._check(socket, partners[port - _FIRST_PORT], StressHeader.unpack(data))
            for partner in partners:
                self._fill_pipeline(socket, partner, pages)
            if all(partner.received == 2 * self.requests for partner in partners):
                return
            socket.wait(_RECEIVE_TIMEOUT)
            self.transport.fabric.sleep(_WAKE_UP)

    def _check(self, socket: Socket, partner: _Partner, got: StressHeader) -> None:
        index = (partner.requests_received if got.op == _REQUEST else partner.acks_received) % self.depth
        ends = {"from_addr": int(self.peer), "from_port": partner.port, "to_addr": int(self.transport.address)}
        expected = got.replace(seq=partner.received, index=index, to_port=socket.port, **ends)
        if got != expected:
            raise BogusHeader(expected, got)
        partner.received += 1
        if got.op == _REQUEST:
            partner.requests_received += 1
            partner.unanswered.append(got)

    def _fill_pipeline(self, socket: Socket, partner: _Partner, pages: list[int]) -> None:
        """Acks and new requests take turns."""
        limit = min(partner.acks_received + self.depth, self.requests)
        while partner.unanswered or partner.requests_sent < limit:
            if partner.unanswered:
                request = partner.unanswered.popleft()
                opcode = Opcode.RDMA_READ if request.rdma_op == _READ else Opcode.RDMA_WRITE
                rdma = RDMA(opcode, pages[0], self.rdma_size, request.rdma_key, self.fence) if request.rdma_op else None
                self._send(socket, partner, request.replace(op=_ACK), StressHeader.size, rdma)
            if partner.requests_sent < limit:
                self._send(socket, partner, self._request(socket, partner, pages), _REQUEST_SIZE)
                partner.requests_sent += 1

    def _request(self, socket: Socket, partner: _Partner, pages: list[int]) -> StressHeader:
        request = StressHeader(op=_REQUEST, index=partner.requests_sent % self.depth)
        if self.rdma_size and partner.sent >= _PLAIN_MESSAGES:
            try:
                request = request.replace(rdma_op=partner.next_rdma, rdma_key=socket.get_mr(pages))
                partner.next_rdma = _READ + _WRITE - partner.next_rdma
            except ExhaustedError:
                self.unlent += 1
        return request

    def _send(
        self, socket: Socket, partner: _Partner, header: StressHeader, size: int, rdma: RDMA | None = None
    ) -> None:
        ends = {"from_addr": int(self.transport.address), "from_port": socket.port, "to_addr": int(self.peer)}
        header = header.replace(seq=partner.sent, to_port=partner.port, **ends)
        socket.sendmsg(bytes(header).ljust(size, b"\0"), (self.peer, partner.port), rdma)
        partner.sent += 1
