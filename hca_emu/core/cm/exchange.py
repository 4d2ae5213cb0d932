"""What connections and service lookups share: a state, a handler, and one message that is being repeated."""

import contextlib
import enum
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from ...device import Port
from ...errors import Refusal
from ...host.closing import ClosesOnExit
from ..mad import Mad, MadAddress, Method, MgmtClass, Record, Send
from .messages import seconds
from .parameters import CM_RETRIES, RESPONSE_TIMEOUT

if TYPE_CHECKING:
    from .manager import ConnectionManager


class State(enum.Enum):
    """The state of a connection or a SIDR exchange, like the kernel's `ib_cm_state`."""

    IDLE = enum.auto()
    REQ_SENT = enum.auto()
    REQ_RECEIVED = enum.auto()
    REP_SENT = enum.auto()
    REP_RECEIVED = enum.auto()
    ESTABLISHED = enum.auto()
    DREQ_SENT = enum.auto()
    DREQ_RECEIVED = enum.auto()
    TIMEWAIT = enum.auto()

    def __str__(self) -> str:
        return self.name


class IBCMEventType(enum.Enum):
    """What a `Notification` reports, like the kernel's `ib_cm_event_type`.

    REQ_RECEIVED and REP_RECEIVED also stand for SIDR's messages. ESTABLISHED follows the RTU or `notify_established`.
    The three UNANSWERED types are the kernel's REQ_ERROR, REP_ERROR and DREQ_ERROR.
    """

    REQ_RECEIVED = enum.auto()
    REP_RECEIVED = enum.auto()
    MRA_RECEIVED = enum.auto()
    REJ_RECEIVED = enum.auto()
    ESTABLISHED = enum.auto()
    DREQ_RECEIVED = enum.auto()
    DREP_RECEIVED = enum.auto()
    REQ_UNANSWERED = enum.auto()
    REP_UNANSWERED = enum.auto()
    DREQ_UNANSWERED = enum.auto()
    TIMEWAIT_EXIT = enum.auto()


class Notification(NamedTuple):
    """What a CM handler gets, like the kernel's `ib_cm_event`.

    Attributes:
        type: What happened.
        source: The `Connection` or `SIDRExchange` that it happened to.
        message: The message that arrived, if one did. Its private data is padded with zeros.
        error: Why a message went unanswered, if one did.
    """

    type: IBCMEventType
    source: Any
    message: Any = None
    error: OSError | None = None


Handler = Callable[[Notification], object]


class Exchange(ClosesOnExit):
    """What the kernel calls an `ib_cm_id`. A passive one starts with its listener's `handler`."""

    def __init__(self, cm: "ConnectionManager", port: Port, to: MadAddress, handler: Handler) -> None:
        self.cm, self.port, self.handler = cm, port, handler
        self.state = State.IDLE
        self.closed = False
        self.local_id = next(cm.comm_ids)
        self.remote_id = 0
        self._to = to
        self._tid = 0
        self._timeout, self._retries = seconds(RESPONSE_TIMEOUT), CM_RETRIES
        self._pending: Send | None = None

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.local_id:#x} from {self.port} to {self._to.av.destination}: {self.state}>"

    def _require(self, what: str, *states: State) -> None:
        if self.state not in states or self.closed:
            now = "closed" if self.closed else f"in {self.state}"
            raise Refusal(what, f"the CM id is {now}, and that needs {' or '.join(map(str, states))}")

    def _request(self, message: Record, state: State, unanswered: IBCMEventType) -> None:
        """Begin a new transaction with this message, and enter `state`."""
        self._tid = self.cm.host.mad.port(self.port).client(MgmtClass.CM).new_tid()
        self._send_with_retries(message, unanswered)
        self.state = state

    def _send(self, message: Record) -> None:
        self.cm.send(self.port, message, self._to, self._tid)

    def _send_with_retries(self, message: Record, unanswered: IBCMEventType) -> None:
        def give_up(send: Send) -> None:
            self._on_timeout()
            self._notify(unanswered, error=send.error)

        mad = Mad.of(Method.SEND, message)
        mad.tid = self._tid
        agent = self.cm.host.mad.port(self.port).client(MgmtClass.CM)
        self._pending = agent.send(
            mad, self._to, timeout=self._timeout, retries=self._retries, on_done=give_up, keep_tid=True
        )

    def _enter(self, state: State) -> None:
        if self._pending is not None:
            self._pending.cancel()
        self._pending, self.state = None, state

    def _on_timeout(self) -> None:
        self._enter(State.IDLE)

    def _notify(self, event_type: IBCMEventType, message: Record | None = None, error: OSError | None = None) -> None:
        if not self.closed:
            self.handler(Notification(event_type, self, message, error))

    def ignore(self) -> None:
        """Close it and send nothing, as a crash would. If the peer repeats its request, that counts as a new one."""
        self._enter(State.IDLE)
        self.closed = True

    def _send_teardown(self) -> None:
        raise NotImplementedError

    def close(self) -> None:
        """Destroy it in any state, like `ib_destroy_cm_id`. Closing again does nothing.

        The peer is told once, by the message that suits the state: a REJ, DREQ, DREP or SIDR_REP. The handler is not
        called again.
        """
        if not (self.closed or self.port.node.engine.closed):
            with contextlib.suppress(Refusal):
                self._send_teardown()
            if self.state is not State.TIMEWAIT:
                self._enter(State.IDLE)
        self.closed = True
