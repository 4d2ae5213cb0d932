"""One end of a connection: the state machine of the specification's chapter 12, as Linux runs it.

Active:   IDLE, REQ_SENT, REP_RECEIVED, ESTABLISHED.        Passive: REQ_RECEIVED, REP_SENT, ESTABLISHED.
Ending:   DREQ_SENT or DREQ_RECEIVED, TIMEWAIT, IDLE.       An MRA changes no state here: it only lengthens a wait.
"""

from typing import TYPE_CHECKING, TypeVar

from ..._engine.enums import QPState, QPType
from ...verbs import QPChanges
from ..mad import MadAddress, Send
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
    """It never touches a QP: qp_attributes() gives the keywords for each move."""

    def __init__(self, cm: "ConnectionManager", terms: NegotiatedParameters, handler: Handler) -> None:
        super().__init__(cm, terms.port, MadAddress(terms.av, pkey_index=terms.pkey_index), handler)
        self.terms = terms
        self.remote_guid = 0
        self._timeout, self._retries = 0.0, 0
        self._last_answer: Addressed | None = None  # what a repeat of the peer's last message gets
        self._prolonged: Send | None = None

    @property
    def peer(self) -> ConnParam | None:
        return self.terms.peer

    def qp_attributes(self, state: QPState) -> QPChanges:
        self._require(f"give the attributes for {state}", *_SETTING_UP, State.ESTABLISHED)
        return self.terms.qp_attributes(state)

    def _message(self, kind: type[M], **fields: int | bytes) -> M:
        return kind(local_comm_id=self.local_id, remote_comm_id=self.remote_id, **fields)

    def _answer(self, message: Addressed) -> None:
        self._last_answer = message
        self._send(message)

    def _enter(self, state: State) -> None:
        super()._enter(state)
        self._last_answer = None
        if state is State.TIMEWAIT:
            self.cm.release_qp(self)
            self.port.node.scheduler.call_later(seconds(self.terms.ack_timeout), self._leave_timewait)
        elif state is State.IDLE:
            self.cm.forget(self)

    def _leave_timewait(self) -> None:
        self._enter(State.IDLE)
        self._tell(IBCMEventType.TIMEWAIT_EXIT)

    def _unanswered(self) -> None:
        self._enter(State.TIMEWAIT if self.state is State.DREQ_SENT else State.IDLE)

    # What the user does

    def start(self, req: REQ) -> None:
        self._timeout = 2 * seconds(self.terms.path.packet_life) + seconds(req.remote_response_timeout)
        self._retries = req.max_cm_retries
        self._new_transaction()
        self._repeat(
            req.replace(local_comm_id=self.local_id), self._timeout, self._retries, IBCMEventType.REQ_UNANSWERED
        )
        self.state = State.REQ_SENT

    def accept(self, offer: ConnParam) -> None:
        """Send the REP. The QP should be in RTR by now."""
        self._require("accept", State.REQ_RECEIVED)
        rep = self.terms.reply(offer).replace(local_comm_id=self.local_id, remote_comm_id=self.remote_id)
        self._repeat(rep, self._timeout, self._retries, IBCMEventType.REP_UNANSWERED)
        self.state, self._last_answer = State.REP_SENT, None

    def confirm(self, private_data: bytes = b"") -> None:
        """Send the RTU."""
        self._require("confirm the connection", State.REP_RECEIVED)
        rtu = self._message(RTU, private_data=private_data)
        self._enter(State.ESTABLISHED)
        self._answer(rtu)

    def ask_for_time(self, service_timeout: int = _SERVICE_TIMEOUT, *, at_once: bool = True) -> None:
        """Send an MRA, or only have one ready for when the peer repeats itself."""
        self._require("send an MRA", *_ANSWERS)
        self._last_answer = self._message(MRA, answers=_ANSWERS[self.state], service_timeout=service_timeout)
        if at_once:
            self._send(self._last_answer)

    def reject(self, reason: int = RejectReason.CONSUMER_DEFINED, private_data: bytes = b"", info: bytes = b"") -> None:
        self._require("reject", *_SETTING_UP)
        answers = _ANSWERS.get(self.state, Answered.OTHER)
        self._send(
            self._message(
                REJ, answers=answers, reason=reason, info=info, info_length=len(info), private_data=private_data
            )
        )
        self._enter(State.TIMEWAIT if self.state is State.REP_SENT else State.IDLE)

    def notify_established(self) -> None:
        """A packet has arrived on the QP, which is as good as the RTU. For the handler of COMM_EST."""
        self._require("establish the connection", State.REP_SENT, State.ESTABLISHED)
        if self.state is State.REP_SENT:
            self._enter(State.ESTABLISHED)
            self._tell(IBCMEventType.ESTABLISHED)

    def disconnect(self, private_data: bytes = b"") -> None:
        """Send a DREQ or, if the peer's has come, the DREP."""
        self._require("disconnect", State.ESTABLISHED, State.DREQ_RECEIVED)
        if self.state is State.DREQ_RECEIVED:
            drep = self._message(DREP, private_data=private_data)
            self._enter(State.TIMEWAIT)
            self._answer(drep)
            return
        assert self.peer is not None
        dreq = self._message(DREQ, remote_qp_num=self.peer.qp_num, private_data=private_data)
        self._new_transaction()
        self._repeat(dreq, self._timeout, self._retries, IBCMEventType.DREQ_UNANSWERED)
        self.state, self._last_answer = State.DREQ_SENT, None

    def _take_leave(self) -> None:
        if self.state is State.REQ_SENT:
            # It does not know the peer's id, so it names itself by its GUID.
            self.reject(RejectReason.TIMEOUT, info=self.port.node.guid.to_bytes(8))
        elif self.state in _SETTING_UP:
            self.reject()
        elif self.state is State.ESTABLISHED and self.terms.qp_type is QPType.XRC_RECV:
            return  # the QP may outlive its creator
        elif self.state in (State.ESTABLISHED, State.DREQ_RECEIVED):
            self.disconnect()
        if self.state is State.DREQ_SENT:
            self._enter(State.TIMEWAIT)

    # What arrives

    def _learn(self, message: REQ | REP) -> None:
        self.remote_id, self.remote_guid = message.local_comm_id, message.ca_guid
        self.terms.learn(message)
        self.cm.record_peer(self)

    def on_req(self, req: REQ, tid: int) -> None:
        self._tid, self._timeout, self._retries = tid, seconds(req.local_response_timeout), req.max_cm_retries
        self._learn(req)
        self.state = State.REQ_RECEIVED
        self._tell(IBCMEventType.REQ_RECEIVED, req)

    def on_repeated_req(self) -> None:
        if self.state is State.TIMEWAIT:
            self._send(self._message(REJ, answers=Answered.REQ, reason=RejectReason.STALE_CONNECTION))
        elif self.state is State.REQ_RECEIVED and self._last_answer is not None:
            self._send(self._last_answer)

    def on_rep(self, rep: REP) -> None:
        if self.state is State.REQ_SENT:
            self._enter(State.REP_RECEIVED)
            self._learn(rep)
            self._tell(IBCMEventType.REP_RECEIVED, rep)
        elif self.state in (State.REP_RECEIVED, State.ESTABLISHED) and self._last_answer is not None:
            self._send(self._last_answer)

    def on_message(self, message: Addressed, tid: int) -> None:
        state = self.state
        match message:
            case RTU() if state is State.REP_SENT:
                self._enter(State.ESTABLISHED)
                self._tell(IBCMEventType.ESTABLISHED, message)
            case MRA() if (state, message.answers) in ((State.REQ_SENT, Answered.REQ), (State.REP_SENT, Answered.REP)):
                self._on_mra(message)
            case REJ() if state in (*_SETTING_UP, State.ESTABLISHED, State.DREQ_SENT):
                used = state in (State.REP_RECEIVED, State.ESTABLISHED, State.DREQ_SENT)
                self._enter(State.TIMEWAIT if used or message.reason == RejectReason.STALE_CONNECTION else State.IDLE)
                self._tell(IBCMEventType.REJ_RECEIVED, message)
            case DREQ() if message.remote_qp_num == self.terms.qp_num:
                self._on_dreq(message, tid)
            case DREP() if state in (State.DREQ_SENT, State.DREQ_RECEIVED):
                self._enter(State.TIMEWAIT)
                self._tell(IBCMEventType.DREP_RECEIVED, message)

    def _on_mra(self, mra: MRA) -> None:
        # Only the first counts, so that a peer that never decides cannot hold this end for ever.
        if self._repeating is not None and self._repeating is not self._prolonged:
            self._prolonged = self._repeating
            self._repeating.wait_longer(seconds(mra.service_timeout) + seconds(self.terms.ack_timeout))
            self._tell(IBCMEventType.MRA_RECEIVED, mra)

    def _on_dreq(self, dreq: DREQ, tid: int) -> None:
        self._tid = tid
        if self.state is State.TIMEWAIT:
            self._send(self._last_answer or self._message(DREP))
        elif self.state in (State.REP_SENT, State.ESTABLISHED, State.DREQ_SENT):
            self._enter(State.DREQ_RECEIVED)
            self._tell(IBCMEventType.DREQ_RECEIVED, dreq)
