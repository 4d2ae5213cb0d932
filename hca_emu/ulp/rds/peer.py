"""The one connection between two hosts. Messages outlive it: they are numbered, kept until acknowledged, and resent."""

import dataclasses
import itertools
from collections import deque
from ipaddress import IPv4Address
from typing import TYPE_CHECKING, NamedTuple

from ... import SGE, Opcode, RemoteAddress, SendWR, WorkCompletion, rdmacm
from ...core.mad import Bits, Record, Reserved
from ..channel import RDMA_ID, queue_sizes
from ..connection import CMChannel
from ..kernel import checksum
from ..module import DelayedWork

if TYPE_CHECKING:
    from .transport import Transport

FRAGMENT_SIZE = 4096
_SEND_SLOTS = 256
_ACK_REQUIRED, _RETRANSMITTED = 0x02, 0x04
_ACK_INTERVAL = 16
_RDMA_EXTENSION = 2
_RNR_TIMER = 10  # 0.32 ms
_SHORTEST_DELAY, _LONGEST_DELAY = 0.001, 1.0


class RDSHeader(Record):
    sequence = Bits(64)  # 0 for a bare acknowledgement
    ack = Bits(64)
    length = Bits(32)
    source_port = Bits(16)
    destination_port = Bits(16)
    flags = Bits(8)
    credit = Bits(8)
    _1 = Reserved(32)
    checksum = Bits(16)
    extension = Bits(8)
    rdma_rkey = Bits(32)  # of the operation that this message follows
    _2 = Reserved(88)


class ConnectPrivateData(Record):
    source = Bits(32)
    destination = Bits(32)
    major_version = Bits(8)
    minor_version = Bits(8)
    minor_mask = Bits(16)
    _1 = Reserved(32)
    ack = Bits(64)
    credit = Bits(32)


class RDMA(NamedTuple):
    """A READ or WRITE that goes just ahead of a message. `address` is a local bus address."""

    opcode: Opcode
    address: int
    length: int
    rkey: int
    fence: bool = True  # the message waits until a READ has finished


@dataclasses.dataclass
class _Message:
    header: RDSHeader
    payload: bytes
    rdma: RDMA | None
    is_resent: bool = False


class Peer:
    def __init__(self, transport: "Transport", address: IPv4Address) -> None:
        self.transport, self.address = transport, address
        self.link: RDSConnection | None = None
        self.received_up_to = 0
        self._sequences = itertools.count(1)
        self._unsent: deque[_Message] = deque()
        self._unacknowledged: deque[_Message] = deque()
        self._owes_ack = False
        self._delay = _SHORTEST_DELAY
        self._reconnect: DelayedWork | None = None

    def submit(self, source_port: int, destination_port: int, payload: bytes, rdma: RDMA | None) -> None:
        ports = {"source_port": source_port, "destination_port": destination_port}
        header = RDSHeader(sequence=next(self._sequences), length=len(payload), **ports)
        if rdma is not None:
            header = header.replace(extension=_RDMA_EXTENSION, rdma_rkey=rdma.rkey)
        self._unsent.append(_Message(header, payload, rdma))
        if self._reconnect is None:
            self._connect()
        self.transmit()

    def _connect(self) -> None:
        self._reconnect = None
        if self.link is None and self._unsent:
            self.link = RDSConnection(self)
            self.link.connect()

    def take_request(self, cm_id: rdmacm.CMID, private_data: bytes) -> None:
        """If both ends connect at once, the request from the lower address wins."""
        old = self.link
        if old is not None and old.is_active and not old.is_up and self.transport.address < self.address:
            cm_id.close()
            return
        if old is not None:
            old.failed(ConnectionResetError("the peer has connected anew"))
        self.acknowledge(ConnectPrivateData.unpack(private_data).ack)
        self.link = RDSConnection(self, cm_id)
        self.link.accept()

    def connected(self) -> None:
        self._delay = _SHORTEST_DELAY
        self.transmit()

    def disconnected(self) -> None:
        self.link = None
        while self._unacknowledged:
            self._unsent.appendleft(dataclasses.replace(self._unacknowledged.pop(), is_resent=True))
        self.close()
        if not self.transport.device.failed:
            self._reconnect = self.transport.work.later(self._delay, self._connect, background=True)
            self._delay = min(2 * self._delay, _LONGEST_DELAY)

    def acknowledge(self, sequence: int) -> None:
        for queue in (self._unacknowledged, self._unsent):
            while queue and queue[0].header.sequence <= sequence:
                queue.popleft()

    def transmit(self) -> None:
        link = self.link
        while link is not None and link.is_up and not link.broken and link.sends.free:
            if not self._unsent:
                if self._owes_ack:
                    self._send(link, _Message(RDSHeader(), b"", None))
                return
            message = self._unsent.popleft()
            # An RDMA with a bad key would break every new connection too, so none is tried twice.
            if message.is_resent and message.rdma is not None:
                self.transport.discarded += 1
            else:
                self._unacknowledged.append(message)
                self._send(link, message)

    def _send(self, link: "RDSConnection", message: _Message) -> None:
        sequence, rdma, self._owes_ack = message.header.sequence, message.rdma, False
        flags = _ACK_REQUIRED if sequence % _ACK_INTERVAL == 1 else 0
        flags |= _ACK_REQUIRED | _RETRANSMITTED if message.is_resent else 0
        header = message.header.replace(ack=self.received_up_to, flags=flags)
        data = bytes(header.replace(checksum=checksum(bytes(header)))) + message.payload
        if rdma is None:
            link.send(data)
        else:
            local, remote = SGE(rdma.address, rdma.length, self.transport.lkey), RemoteAddress(0, rdma.rkey)
            ahead = SendWR(rdma.opcode, local, RDMA_ID, remote, signaled=False)
            link.send(data, rdma=[ahead], fence=rdma.fence and rdma.opcode is Opcode.RDMA_READ)

    def receive(self, header: RDSHeader, payload: bytes) -> bool:
        """Whether a socket has taken the message. A gap in the numbers is accepted."""
        self.acknowledge(header.ack)
        self._owes_ack |= bool(header.flags & _ACK_REQUIRED)
        if not header.sequence or (header.sequence <= self.received_up_to and header.flags & _RETRANSMITTED):
            return False
        self.received_up_to = header.sequence
        if header.extension == _RDMA_EXTENSION:
            self.transport.regions.release(header.rdma_rkey)
        return self.transport.deliver(payload, (self.address, header.source_port), header.destination_port)

    def close(self) -> None:
        if self._reconnect is not None:
            self._reconnect.cancel()


class RDSConnection(CMChannel):
    def __init__(self, peer: Peer, cm_id: rdmacm.CMID | None = None) -> None:
        super().__init__(peer.transport, peer.address, cm_id)
        self.conn_param = {"retry_count": 2, "rnr_retry_count": 7}
        self._peer, self._transport = peer, peer.transport
        self._posted = 0
        self.held.callback(lambda: self._transport.fragments.give_back(self._posted))

    def build(self) -> None:
        self.cm_id.set_option(min_rnr_timer=_RNR_TIMER)
        receives = self._transport.receive_slots
        cq, size = self.add_cq(_SEND_SLOTS + receives + 1), RDSHeader.size + FRAGMENT_SIZE
        qp = self.cm_id.create_qp(self._transport.pd, send_cq=cq, **queue_sizes(_SEND_SLOTS, receives))
        # A message may take two send slots, with its RDMA.
        self.start(qp, self.add_ring(_SEND_SLOTS // 2, size), self.add_ring(receives, size))

    def own_private_data(self) -> bytes:
        ends = {"source": int(self._transport.address), "destination": int(self.peer)}
        return bytes(ConnectPrivateData(major_version=3, minor_mask=1, ack=self._peer.received_up_to, **ends))

    def established(self, private_data: bytes) -> None:
        self._peer.acknowledge(ConnectPrivateData.unpack(private_data).ack)
        self._peer.connected()

    def received(self, data: bytes, wc: WorkCompletion) -> None:
        self._posted -= 1
        is_sound = not checksum(data[: RDSHeader.size])
        if not (is_sound and self._peer.receive(RDSHeader.unpack(data), data[RDSHeader.size :])):
            self._transport.fragments.give_back(1)
        if not is_sound:
            self.failed(ConnectionError("a message had a corrupt header"))

    def replenish(self) -> None:
        """An empty ring raises no more interrupts, so it is always the worker that fills one."""
        in_interrupt = bool(self._posted) and not self._transport.refills_in_worker
        pages = self._transport.fragments.take(len(self.receives.free), in_interrupt=in_interrupt)
        self._posted += pages
        self.receives.post(self.qp, pages)
        self._peer.transmit()

    def failed(self, cause: WorkCompletion | Exception) -> None:
        if self.is_up:
            self._transport.resets.append(cause)
            if isinstance(cause, WorkCompletion):
                self._transport.log(
                    f"completion on {self.peer} had status {cause.status_code}, disconnecting and reconnecting"
                )
        self.close()
        self._peer.disconnected()
