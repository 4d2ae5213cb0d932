"""One end of a connection: the state machine of the specification's chapter 12, as Linux runs it.

Active:   IDLE, REQ_SENT, REP_RECEIVED, ESTABLISHED.        Passive: REQ_RECEIVED, REP_SENT, ESTABLISHED.
Ending:   DREQ_SENT or DREQ_RECEIVED, TIMEWAIT, IDLE.       An MRA changes no state here: it only lengthens a wait.
"""

from typing import TYPE_CHECKING, TypeVar

from ..._engine.enums import QPState, QPType
from ...verbs import QPChanges
from ..mad import Send
from .exchange import Exchange, Handler, IBCMEventType, State
from .messages import DREP, DREQ, MRA, REJ, REP, REQ, RTU, Addressed, Answered, RejectReason, seconds
from .parameters import ConnParam, NegotiatedParameters

if TYPE_CHECKING:
    from .manager import ConnectionManager

M = TypeVar("M", bound=Addressed)

_SERVICE_TIMEOUT = 24  # a time code: 66 s
_ANSWERS = {State.REQ_RECEIVED: Answered.REQ, State.REP_RECEIVED: Answered.REP}
_SETTING_UP = (State.REQ_SENT, State.REQ_RECEIVED, State.REP_SENT, State.REP_RECEIVED)


class Connection(Exchange):
    """One end of a connection, like the kernel's `ib_cm_id`.

    `ConnectionManager.connect` makes the active end, and a listener's handler gets the passive one. It never touches a
    QP: `qp_attributes` gives the keywords for each transition. No method blocks. A call in the wrong state, or after
    `close`, raises `Refusal` with EINVAL.

    Attributes:
        state: The `State` that it is in.
        handler: The function that gets each `Notification`. It may be replaced, and must not block.
        port: The local port.
    """

    def __init__(self, cm: "ConnectionManager", params: NegotiatedParameters, handler: Handler) -> None:
        super().__init__(cm, params.port, params.mad_address, handler)
        self.params = params
        self.remote_guid = 0

        self._last_response: Addressed | None = None  # resent if the peer repeats its last message
        self._mra_received_for: Send | None = None

    @property
    def peer(self) -> ConnParam | None:
        """The peer's parameters, or None until its REQ or REP has come."""
        return self.params.peer

    def qp_attributes(self, state: QPState) -> QPChanges:
        """Return the keywords of `qp.modify` for INIT, RTR or RTS, like `ib_cm_init_qp_attr`.

        It is valid from the REQ until the connection begins to end.

        Raises:
            Refusal: `state` is not one of those three, or is RTR or RTS and the peer's REP has not come.
        """
        self._require(f"give the attributes for {state}", *_SETTING_UP, State.ESTABLISHED)
        return self.params.qp_attributes(state)

    def _message(self, kind: type[M], **fields: int | bytes) -> M:
        return kind(local_comm_id=self.local_id, remote_comm_id=self.remote_id, **fields)

    def _respond(self, message: Addressed) -> None:
        self._last_response = message
        self._send(message)

    def _enter(self, state: State) -> None:
        super()._enter(state)
        self._last_response = None
        if state is State.TIMEWAIT:
            self.cm.release_qp(self)
            self.port.node.scheduler.call_later(seconds(self.params.ack_timeout), self._leave_timewait)
        elif state is State.IDLE:
            self.cm.forget(self)

    def _leave_timewait(self) -> None:
        self._enter(State.IDLE)
        self._notify(IBCMEventType.TIMEWAIT_EXIT)

    def _on_timeout(self) -> None:
        self._enter(State.TIMEWAIT if self.state is State.DREQ_SENT else State.IDLE)

    # Calls from the user

    def start(self, req: REQ) -> None:
        """Send the REQ.

        :meta private:
        """
        self._timeout = 2 * seconds(self.params.path.packet_life) + seconds(req.remote_response_timeout)
        self._retries = req.max_cm_retries
        req = req.replace(local_comm_id=self.local_id)
        self._request(req, State.REQ_SENT, IBCMEventType.REQ_UNANSWERED)

    def accept(self, offer: ConnParam) -> None:
        """Send the REP, like `ib_send_cm_rep`. The QP should be in RTR by now.

        It is valid in REQ_RECEIVED, and leads to REP_SENT. The REP is repeated until the RTU comes or the retries run
        out.

        Raises:
            Refusal: The state is wrong, or `offer` has more than 196 bytes of private data.
        """
        self._require("accept", State.REQ_RECEIVED)
        rep = self.params.reply(offer).replace(local_comm_id=self.local_id, remote_comm_id=self.remote_id)
        self._send_with_retries(rep, IBCMEventType.REP_UNANSWERED)
        self.state, self._last_response = State.REP_SENT, None

    def confirm(self, private_data: bytes = b"") -> None:
        """Send the RTU, like `ib_send_cm_rtu`.

        It is valid in REP_RECEIVED, and leads to ESTABLISHED.

        Raises:
            Refusal: The state is wrong, or there are more than 224 bytes of private data.
        """
        self._require("confirm the connection", State.REP_RECEIVED)
        rtu = self._message(RTU, private_data=private_data)
        self._enter(State.ESTABLISHED)
        self._respond(rtu)

    def ask_for_time(self, service_timeout: int = _SERVICE_TIMEOUT, *, at_once: bool = True) -> None:
        """Send an MRA, like `ib_send_cm_mra`, so that the peer waits longer for an answer.

        It is valid in REQ_RECEIVED and REP_RECEIVED, and changes no state.

        Args:
            service_timeout: A time code for how much longer. The default is 66 s.
            at_once: If false, the MRA is sent only if the peer repeats its message.

        Raises:
            Refusal: The state is wrong.
        """
        self._require("send an MRA", *_ANSWERS)
        self._last_response = self._message(MRA, answers=_ANSWERS[self.state], service_timeout=service_timeout)
        if at_once:
            self._send(self._last_response)

    def reject(self, reason: int = RejectReason.CONSUMER_DEFINED, private_data: bytes = b"", info: bytes = b"") -> None:
        """Send a REJ, like `ib_send_cm_rej`.

        It is valid while the connection is being set up. It leads to IDLE or, from REP_SENT, to TIMEWAIT.

        Args:
            reason: A `RejectReason`.
            private_data: Up to 148 bytes.
            info: Up to 72 bytes of additional reject information.

        Raises:
            Refusal: The state is wrong, or the data is too long.
        """
        self._require("reject", *_SETTING_UP)
        answers = _ANSWERS.get(self.state, Answered.OTHER)
        rej = self._message(REJ, answers=answers, reason=reason, private_data=private_data)
        self._send(rej.replace(info=info, info_length=len(info)))
        self._enter(State.TIMEWAIT if self.state is State.REP_SENT else State.IDLE)

    def notify_established(self) -> None:
        """Enter ESTABLISHED without the RTU, like `ib_cm_notify`. Call it on COMM_EST or a first completion.

        In REP_SENT the handler gets ESTABLISHED. In ESTABLISHED nothing happens.

        Raises:
            Refusal: It is in any other state.
        """
        self._require("establish the connection", State.REP_SENT, State.ESTABLISHED)
        if self.state is State.REP_SENT:
            self._enter(State.ESTABLISHED)
            self._notify(IBCMEventType.ESTABLISHED)

    def disconnect(self, private_data: bytes = b"") -> None:
        """Send a DREQ or, if the peer's has come, the DREP, like `ib_send_cm_dreq` and `ib_send_cm_drep`.

        It is valid in ESTABLISHED and DREQ_RECEIVED. After the DREP, timewait lasts for the path's ACK timeout, which
        is 2 s by default on InfiniBand, and then the handler gets TIMEWAIT_EXIT.

        Raises:
            Refusal: The state is wrong, or the private data is longer than a DREQ's 220 bytes or a DREP's 224.
        """
        self._require("disconnect", State.ESTABLISHED, State.DREQ_RECEIVED)
        if self.state is State.DREQ_RECEIVED:
            drep = self._message(DREP, private_data=private_data)
            self._enter(State.TIMEWAIT)
            self._respond(drep)
            return
        assert self.peer is not None
        dreq = self._message(DREQ, remote_qp_num=self.peer.qp_num, private_data=private_data)
        self._request(dreq, State.DREQ_SENT, IBCMEventType.DREQ_UNANSWERED)
        self._last_response = None

    def _send_teardown(self) -> None:
        if self.state is State.REQ_SENT:
            # It does not know the peer's id, so it names itself by its GUID.
            self.reject(RejectReason.TIMEOUT, info=self.port.node.guid.to_bytes(8))
        elif self.state in _SETTING_UP:
            self.reject()
        elif self.state is State.ESTABLISHED and self.params.qp_type is QPType.XRC_RECV:
            return  # the QP may outlive its creator
        elif self.state in (State.ESTABLISHED, State.DREQ_RECEIVED):
            self.disconnect()
        if self.state is State.DREQ_SENT:
            self._enter(State.TIMEWAIT)

    # What arrives

    def _record_peer(self, message: REQ | REP) -> None:
        self.remote_id, self.remote_guid = message.local_comm_id, message.ca_guid
        self.params.take_peer_params(message)
        self.cm.record_peer(self)

    def on_req(self, req: REQ, tid: int) -> None:
        """Take the REQ that created this passive end.

        :meta private:
        """
        self._tid, self._timeout, self._retries = tid, seconds(req.local_response_timeout), req.max_cm_retries
        self._record_peer(req)
        self.state = State.REQ_RECEIVED
        self._notify(IBCMEventType.REQ_RECEIVED, req)

    def on_repeated_req(self) -> None:
        """Answer a duplicate of that REQ.

        :meta private:
        """
        if self.state is State.TIMEWAIT:
            self._send(self._message(REJ, answers=Answered.REQ, reason=RejectReason.STALE_CONNECTION))
        elif self.state is State.REQ_RECEIVED and self._last_response is not None:
            self._send(self._last_response)

    def on_rep(self, rep: REP) -> None:
        """Take a REP, or answer a duplicate of it.

        :meta private:
        """
        if self.state is State.REQ_SENT:
            self._enter(State.REP_RECEIVED)
            self._record_peer(rep)
            self._notify(IBCMEventType.REP_RECEIVED, rep)
        elif self.state in (State.REP_RECEIVED, State.ESTABLISHED) and self._last_response is not None:
            self._send(self._last_response)

    def on_message(self, message: Addressed, tid: int) -> None:
        """Take an RTU, MRA, REJ, DREQ or DREP.

        :meta private:
        """
        state = self.state
        match message:
            case RTU() if state is State.REP_SENT:
                self._enter(State.ESTABLISHED)
                self._notify(IBCMEventType.ESTABLISHED, message)
            case MRA() if (state, message.answers) in ((State.REQ_SENT, Answered.REQ), (State.REP_SENT, Answered.REP)):
                self._on_mra(message)
            case REJ() if state in (*_SETTING_UP, State.ESTABLISHED, State.DREQ_SENT):
                used = state in (State.REP_RECEIVED, State.ESTABLISHED, State.DREQ_SENT)
                self._enter(State.TIMEWAIT if used or message.reason == RejectReason.STALE_CONNECTION else State.IDLE)
                self._notify(IBCMEventType.REJ_RECEIVED, message)
            case DREQ() if message.remote_qp_num == self.params.qp_num:
                self._on_dreq(message, tid)
            case DREP() if state in (State.DREQ_SENT, State.DREQ_RECEIVED):
                self._enter(State.TIMEWAIT)
                self._notify(IBCMEventType.DREP_RECEIVED, message)

    def _on_mra(self, mra: MRA) -> None:
        # Only the first counts, so that a peer that never decides cannot hold this end for ever.
        if self._pending is not None and self._pending is not self._mra_received_for:
            self._mra_received_for = self._pending
            self._pending.wait_longer(seconds(mra.service_timeout) + seconds(self.params.ack_timeout))
            self._notify(IBCMEventType.MRA_RECEIVED, mra)

    def _on_dreq(self, dreq: DREQ, tid: int) -> None:
        self._tid = tid
        if self.state is State.TIMEWAIT:
            self._send(self._last_response or self._message(DREP))
        elif self.state in (State.REP_SENT, State.ESTABLISHED, State.DREQ_SENT):
            self._enter(State.DREQ_RECEIVED)
            self._notify(IBCMEventType.DREQ_RECEIVED, dreq)
