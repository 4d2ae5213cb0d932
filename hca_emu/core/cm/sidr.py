"""SIDR, by which a datagram user learns the QP number and Q_Key of a service."""

from .exchange import Exchange, IBCMEventType, State
from .messages import SIDR_REP, SIDR_REQ, SIDRStatus


class SIDRExchange(Exchange):
    """One SIDR_REQ and its SIDR_REP, after which it is IDLE.

    `ConnectionManager.look_up` makes the active end, and a listener's handler gets the passive one.
    """

    service_id = 0

    @property
    def key(self) -> tuple[object, ...]:
        """What identifies a duplicate of the request.

        :meta private:
        """
        return self.port, self._to.av.destination, self.remote_id

    def _enter(self, state: State) -> None:
        super()._enter(state)
        self.cm.forget_sidr(self)

    def start(self, req: SIDR_REQ) -> None:
        """Send the SIDR_REQ.

        :meta private:
        """
        self._request(req.replace(request_id=self.local_id), State.REQ_SENT, IBCMEventType.REQ_UNANSWERED)

    def on_req(self, req: SIDR_REQ, tid: int) -> None:
        """Take the SIDR_REQ.

        :meta private:
        """
        self._tid, self.service_id, self.state = tid, req.service_id, State.REQ_RECEIVED
        self._notify(IBCMEventType.REQ_RECEIVED, req)

    def on_rep(self, rep: SIDR_REP) -> None:
        """Take the SIDR_REP.

        :meta private:
        """
        self._enter(State.IDLE)
        self._notify(IBCMEventType.REP_RECEIVED, rep)

    def answer(
        self, qp_num: int = 0, qkey: int = 0, private_data: bytes = b"", status: int = SIDRStatus.SUCCESS
    ) -> None:
        """Send the SIDR_REP, like `ib_send_cm_sidr_rep`. It is valid in REQ_RECEIVED, and leads to IDLE.

        Raises:
            Refusal: The state is wrong, or there are more than 136 bytes of private data.
        """
        self._require("answer a service lookup", State.REQ_RECEIVED)
        fields = {"request_id": self.remote_id, "service_id": self.service_id, "qp_num": qp_num, "qkey": qkey}
        self._send(SIDR_REP(status=status, private_data=private_data, **fields))
        self._enter(State.IDLE)

    def _send_teardown(self) -> None:
        if self.state is State.REQ_RECEIVED:
            self.answer(status=SIDRStatus.REJECTED)
