"""The events of a trace. Their fields are numbers, text, lists and dicts, so they read back from JSON unchanged."""

import dataclasses
from typing import Any, ClassVar, TypeVar, cast, dataclass_transform

E = TypeVar("E", bound=type["TraceEvent"])

TYPES: dict[str, type["TraceEvent"]] = {}  # by the `type` of a JSON line


@dataclasses.dataclass(slots=True)
class TraceEvent:
    """The base of all events.

    Where an event has a `place`, that is the file and line that made the call. For C code it needs `-g`.

    Attributes:
        type: What a line of a trace file calls this kind of event.
        time_ns: When it happened, counted from the fabric's creation.
        host: The name of a host, `host/device` if that has several devices, or the name of a switch.
    """

    type: ClassVar[str]
    time_ns: int
    host: str

    @property
    def time(self) -> float:
        """When it happened, in seconds."""
        return self.time_ns / 1e9

    @property
    def summary(self) -> str:
        """What happened, in one line."""
        raise NotImplementedError

    def __str__(self) -> str:
        place = getattr(self, "place", None)
        return f"{self.time:14.9f} {self.host:<8} {self.summary}" + (f"  [{place}]" if place else "")


@dataclass_transform()
def _event(kind: E) -> E:
    made = cast(E, dataclasses.dataclass(slots=True)(kind))
    TYPES[made.type] = made
    return made


def _because(explanation: str | None) -> str:
    return f": {' '.join(explanation.split())}" if explanation else ""


# Calls


@_event
class VerbCall(TraceEvent):
    """Any verb but a post or a poll. One that returns something is recorded when it does, and others as they begin."""

    type = "verb"
    process: str
    verb: str
    target: str
    arguments: dict[str, Any]
    result: Any
    place: str | None

    @property
    def summary(self) -> str:
        shown = [self.target, *(f"{name}={value}" for name, value in self.arguments.items())]
        return f"{self.verb}({', '.join(shown)})" + ("" if self.result is None else f" -> {self.result}")


@_event
class Refused(TraceEvent):
    """A verb was refused. `errno` is the error's name."""

    type = "refused"
    verb: str
    errno: str
    explanation: str
    place: str | None

    @property
    def summary(self) -> str:
        return f"{self.verb} refused{_because(self.explanation)}"


@_event
class Posted(TraceEvent):
    """A work request was posted to the `queue` named `send`, `receive` or `shared`.

    `lkey` and `offset` say where its first piece is. For an SRQ, `qp` is the SRQ's number.
    """

    type = "posted"
    queue: str  # send, receive or shared
    qp: int
    wr_id: int | None
    opcode: str
    length: int
    flags: list[str]
    lkey: int | None
    offset: int | None
    rkey: int | None
    place: str | None

    @property
    def summary(self) -> str:
        queue = f"{'SRQ' if self.queue == 'shared' else 'QP'} {self.qp:#x}"
        return " ".join([f"{queue} post {self.opcode} wr_id={self.wr_id}, {self.length} bytes", *self.flags])


# Completions


@dataclasses.dataclass(slots=True)
class Completion(TraceEvent):
    """The base of the events of a completion. `opcode` and `length` are None unless the request succeeded."""

    cq: int
    qp: int
    queue: str  # send or receive
    wr_id: int | None
    status: str
    opcode: str | None
    length: int | None
    explanation: str | None

    def _outcome(self) -> str:
        return f"{self.opcode or self.queue} wr_id={self.wr_id} of QP {self.qp:#x}, {self.status}"


@_event
class CompletionQueued(Completion):
    """The device put a completion on a CQ."""

    type = "queued"

    @property
    def summary(self) -> str:
        reason = self.explanation and self.explanation.partition("Why: ")[2].partition("\n")[0]
        return f"CQ {self.cq:#x} gets {self._outcome()}{_because(reason)}"


@_event
class CompletionPolled(Completion):
    """A poll took a completion from a CQ."""

    type = "polled"

    @property
    def summary(self) -> str:
        return f"CQ {self.cq:#x} polled {self._outcome()}"


@_event
class Armed(TraceEvent):
    """A CQ was armed for an event."""

    type = "armed"
    cq: int
    solicited_only: bool
    place: str | None

    @property
    def summary(self) -> str:
        return f"CQ {self.cq:#x} armed" + (" for solicited completions" if self.solicited_only else "")


@_event
class Notified(TraceEvent):
    """A program took a completion event from its channel."""

    type = "notified"
    cq: int
    place: str | None

    @property
    def summary(self) -> str:
        return f"CQ {self.cq:#x} event taken"


# Packets


@dataclasses.dataclass(slots=True)
class PacketEvent(TraceEvent):
    """A run of `count` packets from `psn` on. All its events have one `id`, which is 0 if the trace began later."""

    id: int
    source: str
    kind: str
    transport: str
    slid: int
    dlid: int
    src_qp: int
    dest_qp: int
    psn: int
    count: int
    length: int

    def _label(self) -> str:
        psns = f"PSN {self.psn}" + (f"+{self.count - 1}" if self.count > 1 else "")
        return f"#{self.id} {self.transport} {self.kind} {psns}"


@_event
class PacketSent(PacketEvent):
    """Packets were sent. `first` and `last` say whether they begin and end a message.

    In virtual time, a request counts as sent at the moment that it arrives.
    """

    type = "sent"
    first: bool
    last: bool
    retry: bool
    dgid: str | None = None  # on RoCE, whose LIDs are 0

    @property
    def summary(self) -> str:
        way = f"QP {self.src_qp:#x} to {self.dgid or f'LID {self.dlid}'} QP {self.dest_qp:#x}"
        return f"{'resent' if self.retry else 'sent'} {self._label()}, {self.length} bytes, {way}"


@_event
class PacketDelivered(PacketEvent):
    """Packets passed the port's checks and reached `qp`, which may still drop them."""

    type = "delivered"
    qp: int

    @property
    def summary(self) -> str:
        return f"got {self._label()} on QP {self.qp:#x}"


@_event
class PacketDropped(PacketEvent):
    """Packets were dropped. `cause` names the reason, and `explanation` puts it in words."""

    type = "dropped"
    cause: str
    explanation: str

    @property
    def summary(self) -> str:
        return f"dropped {self._label()}{_because(self.explanation)}"


@_event
class Retry(TraceEvent):
    """A requester goes back to `psn`. `explanation` is the loss behind it, if that is known."""

    type = "retry"
    qp: int
    psn: int
    reason: str  # timeout, sequence or rnr
    attempt: int
    explanation: str | None

    @property
    def summary(self) -> str:
        return f"QP {self.qp:#x} retry {self.attempt} from PSN {self.psn} ({self.reason}){_because(self.explanation)}"


@_event
class MadSent(TraceEvent):
    """What the packet with this `id` carries. `fields` leaves out those that are zero."""

    type = "mad"
    id: int
    name: str
    mgmt_class: int
    method: int
    attribute: int
    modifier: int
    tid: int
    status: int
    fields: dict[str, Any]

    @property
    def summary(self) -> str:
        return f"#{self.id} is {self.name}, TID {self.tid:#x}" + (f", status {self.status:#x}" if self.status else "")


# State


@_event
class QPStateChange(TraceEvent):
    """A QP went from the state `old` to `new`. After an error, `explanation` says why."""

    type = "qp_state"
    qp: int
    old: str
    new: str
    explanation: str | None

    @property
    def summary(self) -> str:
        return f"QP {self.qp:#x} {self.old} -> {self.new}{_because(self.explanation)}"


@_event
class PortStateChange(TraceEvent):
    """A port of an HCA or a switch changed its state."""

    type = "port_state"
    port: int
    state: str
    lid: int
    on_switch: bool

    @property
    def summary(self) -> str:
        return f"port {self.port} is {self.state}" + (f", LID {self.lid}" if self.lid else "")


@_event
class SMStateChange(TraceEvent):
    """The built-in subnet manager went from `old` to `new`. Each is `stopped`, `starting` or `running`."""

    type = "sm_state"
    old: str
    new: str

    @property
    def summary(self) -> str:
        return f"the SM is {self.new}"


@_event
class AsyncEventRaised(TraceEvent):
    """An asynchronous event was raised. A port's or a device's is recorded once, however many contexts get it."""

    type = "async_event"
    event: str
    element: str
    explanation: str | None

    @property
    def summary(self) -> str:
        return " ".join(self.explanation.split()) if self.explanation else f"{self.event} on {self.element}"


@_event
class PoolChange(TraceEvent):
    """Something was taken from one of a device's pools, or given back."""

    type = "pool"
    pool: str
    used: int
    limit: int

    @property
    def summary(self) -> str:
        return f"{self.used} of {self.limit} {self.pool} in use"


# The rest


@_event
class KernelLogLine(TraceEvent):
    """A line was written to a host's kernel log."""

    type = "log"
    text: str
    level: str  # error or info

    @property
    def summary(self) -> str:
        return f"kernel: {self.text}"


@_event
class FaultFired(TraceEvent):
    """An injected fault fired. `id` is the packet that it hit, if any."""

    type = "fault"
    fault: str
    id: int | None

    @property
    def summary(self) -> str:
        return f"fault `{self.fault}` fired" + (f" on #{self.id}" if self.id else "")


@_event
class FindingReported(TraceEvent):
    """A finding was reported."""

    type = "finding"
    name: str
    explanation: str
    place: str | None

    @property
    def summary(self) -> str:
        return f"finding {self.name}{_because(self.explanation)}"


@_event
class Note(TraceEvent):
    """A line of text from `Trace.note`."""

    type = "note"
    text: str

    @property
    def summary(self) -> str:
        return self.text


@_event
class Lost(TraceEvent):
    """Stands for events that are missing. `count` is None if nobody knows how many."""

    type = "lost"
    count: int | None
    why: str

    @property
    def summary(self) -> str:
        return f"{'some' if self.count is None else self.count} events are missing: {self.why}"
