"""Connected mode. Each direction has its own RC connection, made when the first frame needs it."""

from typing import TYPE_CHECKING

from ... import QPState, QPType, Refusal, WorkCompletion, cm
from ...core.mad import Bits, Record
from ..channel import Channel, describe, queue_sizes
from ..kernel import return_code
from .packets import Encapsulation, LinkAddress
from .route import PendingFrames

if TYPE_CHECKING:
    from .interface import Interface
    from .paths import IPoIBPath

CONNECTED_MTU = 65520
SERVICE_BASE = 0x1000_0000_0000_0000  # plus the datagram QP's number
_FRAME_BYTES = Encapsulation.size + CONNECTED_MTU


class CMPrivateData(Record):
    """The private data of a REQ or a REP."""

    qp_num = Bits(32)  # of the sender's datagram QP
    buffer_size = Bits(32)


class _RCConnection(Channel):
    connection: cm.Connection

    def __init__(self, interface: "Interface") -> None:
        super().__init__(interface)
        self.interface = interface

    def _create_qp(self, send_slots: int, receive_slots: int) -> None:
        interface = self.interface
        cq = self.add_cq(send_slots + receive_slots)
        qp = interface.pd.create_qp(QPType.RC, send_cq=cq, **queue_sizes(send_slots, receive_slots))
        self.held.enter_context(qp)
        qp.modify(state=QPState.INIT, port_num=interface.port.number, pkey_index=interface.pkey_index or 0, access=0)
        self.start(qp, self.add_ring(send_slots, _FRAME_BYTES), self.add_ring(receive_slots, _FRAME_BYTES))

    def _offer(self) -> cm.ConnParam:
        """IP does not expect a reliable link, so the QPs never retry."""
        private_data = CMPrivateData(qp_num=self.interface.link_address.qp_num, buffer_size=_FRAME_BYTES)
        return cm.ConnParam(self.qp.qp_num, bytes(private_data), retry_count=0, rnr_retry_count=0)

    def received(self, data: bytes, wc: WorkCompletion) -> None:
        if self.connection.state is cm.State.REP_SENT:
            self.connection.notify_established()
        self.interface.receive(data, None)


class Outbound(_RCConnection):
    def __init__(self, path: "IPoIBPath", peer: LinkAddress) -> None:
        super().__init__(path.interface)
        self._path, self._peer = path, peer
        self._waiting = PendingFrames(self.interface)
        self._largest_frame = 0  # known once the peer has answered

    def submit(self, frame: bytes) -> None:
        if not self._largest_frame:
            self._waiting.add(frame, self._peer)
            if self._peer.qp_num not in self._path.connections:
                self._path.connections[self._peer.qp_num] = self
                self._connect()
        elif len(frame) > self._largest_frame:
            self.interface.stats.tx_dropped += 1
        else:
            self.interface.send_through(self, frame)

    def _connect(self) -> None:
        interface, record = self.interface, self._path.record
        assert record is not None
        try:
            self._create_qp(interface.behaviour.send_slots, 1)
            service, handler = SERVICE_BASE | self._peer.qp_num, interface.work.deferred(self._cm_handler)
            self.connection = interface.host.cm.connect(record, service, self._offer(), handler)
            self.held.enter_context(self.connection)
        except Refusal as refusal:
            interface.log(f"failed to create tx qp: {return_code(refusal)}")
            self._give_up(refusal)

    def _cm_handler(self, event: cm.Notification) -> None:
        if self.closed or event.type is cm.IBCMEventType.MRA_RECEIVED:
            return
        if event.type is not cm.IBCMEventType.REP_RECEIVED:
            self._give_up(event.error)
            return
        try:
            self.move_qp(self.connection)
            self.connection.confirm()
        except Refusal as refusal:
            self._give_up(refusal)
            return
        self._largest_frame = max(CMPrivateData.unpack(event.message.private_data).buffer_size, Encapsulation.size)
        for frame, _ in self._waiting.take():
            self.submit(frame)

    def failed(self, cause: WorkCompletion | Exception) -> None:
        if isinstance(cause, WorkCompletion):
            self.interface.log(f"failed cm send event (status={cause.status_code}, vend_err {cause.vendor_err:x})")
        self.interface.stats.tx_errors += 1
        self._give_up(ConnectionResetError(describe(cause)))

    def _give_up(self, error: OSError | None) -> None:
        """The next frame starts afresh, from the path, since the peer may have moved."""
        self._path.error = error
        self._path.make_stale()
        self.close()

    def close(self) -> None:
        self._path.connections.pop(self._peer.qp_num, None)
        self._waiting.drop()
        super().close()


class Inbound(_RCConnection):
    """A peer has one at most: its next request replaces a connection whose end went unnoticed."""

    def __init__(self, interface: "Interface", request: cm.Notification) -> None:
        super().__init__(interface)
        self.connection = self.held.enter_context(request.source)
        self._peer = request.message.local_gid, CMPrivateData.unpack(request.message.private_data).qp_num

    def accept(self) -> None:
        interface = self.interface
        if earlier := interface.inbound.get(self._peer):
            earlier.close()
        interface.inbound[self._peer] = self
        self.connection.handler = interface.work.deferred(self.close_on_disconnect)
        try:
            self._create_qp(1, interface.behaviour.receive_slots)
            self.move_qp(self.connection)
            self.connection.accept(self._offer())
        except Refusal as refusal:
            interface.log(f"failed to accept a connection: {return_code(refusal)}")
            self.close()

    def close(self) -> None:
        self.interface.inbound.pop(self._peer, None)
        super().close()
