"""Turn the engine's records into events."""

import errno
import os
from collections.abc import Callable
from typing import Any

from .._engine import Cause, Engine
from .._engine.enums import (
    CAUSE_NAMES,
    PACKET_NAMES,
    Opcode,
    PortState,
    QPState,
    QPType,
    WCOpcode,
    WCStatus,
    Why,
    c_names,
)
from ..errors import PostError, explain_completion, refusal_from, word
from ..errors.causes import gid_text
from . import events
from .callers import Callers, Site, callsite_of

MadReader = Callable[[bytes], tuple[Any, ...]]  # gives the fields of MadSent from `name` on

_RECORDS = c_names("hca_record_kind", "HCA_RECORD_")
_RETRIES = c_names("hca_retry", "HCA_RETRY_")
_FLAGS = c_names("hca_send_flags", "HCA_SEND_")
_OPCODES, _WC_OPCODES, _STATUSES, _TRANSPORTS = (
    {member.value: member.name for member in kind} for kind in (Opcode, WCOpcode, WCStatus, QPType)
)
_QUEUES = ("send", "receive", "shared")
_POSTS = ("post_send", "post_recv", "post_srq_recv")
_ADDRESS_FIELDS: dict[int, str] = {Why.KEY_RANGE: "b", Why.NOT_MAPPED: "b", Why.MISALIGNED: "a"}


def short_callsite(site: Site) -> str | None:
    """Without its directory, which differs from machine to machine."""
    found = callsite_of(site)
    return found and os.path.basename(found.file) + (f":{found.line}" if found.line else "")


class Decoder:
    """A record of the kind HCA_RECORD_POSTED is decoded by _posted(), and so on."""

    def __init__(self, engine: Engine, callers: Callers, started_ns: int, read_mad: MadReader) -> None:
        self.callers = callers
        self._engine = engine
        self._started_ns = started_ns
        self._read_mad = read_mad
        self._methods = {kind: getattr(self, f"_{name.lower()}", None) for kind, name in _RECORDS.items()}
        self._callsites: dict[Site, str | None] = {}
        self._hosts: dict[int, str] = {}

    def forget_names(self) -> None:
        """A device's name changes when its host gets another."""
        self._hosts.clear()

    def decode(self, record: Any) -> events.TraceEvent:
        method: Any = self._methods[record.kind]
        event: events.TraceEvent = method(record, record.time_ns - self._started_ns, self._host(record.node))
        return event

    def mad(self, sent: Any, payload: bytes) -> events.MadSent:
        return events.MadSent(sent.time_ns, sent.host, sent.id, *self._read_mad(payload))

    def _host(self, node: int) -> str:
        if node not in self._hosts:
            self._hosts[node] = str(self._engine.node_names.get(node, ""))
        return self._hosts[node]

    def _callsite(self, record: Any) -> str | None:
        site = self.callers.site(record.callsite)
        if site not in self._callsites:
            self._callsites[site] = short_callsite(site)
        return self._callsites[site]

    def _wr_id(self, wr_id: int) -> int | None:
        return None if self.callers.may_be_address(wr_id) else wr_id

    def without_address(self, text: str, cause: Cause) -> str:
        if self.callers.has_programs and cause.code in _ADDRESS_FIELDS:
            return text.replace(f" {getattr(cause, _ADDRESS_FIELDS[cause.code]):#x}", " <address>")
        return text

    def _why(self, record: Any) -> str | None:
        if not record.cause.code:
            return None
        cause = Cause.read(record.cause)
        return self.without_address(word(self._engine, cause)[0], cause)

    def _lost(self, record: Any, time_ns: int, host: str) -> events.TraceEvent:
        why = "only the latest are kept" if record.b else "the supervisor stopped reading them"
        return events.Lost(time_ns, host, record.a, why)

    def _posted(self, record: Any, time_ns: int, host: str) -> events.TraceEvent:
        request = record.request
        queue, bits, offset = request.queue, request.flags, request.offset
        opcode = "RECV" if queue else _OPCODES[request.opcode]
        flags = [name for bit, name in reversed(_FLAGS.items()) if bit & bits]
        memory = request.lkey or None, None if offset < 0 else offset, request.rkey or None
        what = self._wr_id(request.wr_id), opcode, request.length, flags
        return events.Posted(time_ns, host, _QUEUES[queue], record.qp, *what, *memory, self._callsite(record))

    def _refused(self, record: Any, time_ns: int, host: str) -> events.TraceEvent:
        queue = record.request.queue
        what = f"post a {'receive' if queue else 'send'} to {'SRQ' if _QUEUES[queue] == 'shared' else 'QP'}"
        refusal = refusal_from(PostError, self._engine, f"{what} {record.qp:#x}", record.a, Cause.read(record.cause))
        code = errno.errorcode[record.a]
        return events.Refused(time_ns, host, _POSTS[queue], code, str(refusal), self._callsite(record))

    def _completion(self, record: Any, host: str) -> tuple[Any, ...]:
        completion = record.completion
        status, wr_id = completion.status, self._wr_id(completion.wr_id)
        queue = "send" if completion.is_send else "receive"
        head = completion.cq, record.qp, queue, wr_id, _STATUSES[status]
        if not status:
            return *head, _WC_OPCODES[completion.opcode], completion.byte_len, None
        cause = Cause.read(record.cause)
        text = explain_completion(self._engine, f"{queue} {wr_id} on QP {record.qp:#x} at {host}", status, cause)
        return *head, None, None, self.without_address(text, cause)

    def _queued(self, record: Any, time_ns: int, host: str) -> events.TraceEvent:
        return events.CompletionQueued(time_ns, host, *self._completion(record, host))

    def _polled(self, record: Any, time_ns: int, host: str) -> events.TraceEvent:
        return events.CompletionPolled(time_ns, host, *self._completion(record, host))

    def _armed(self, record: Any, time_ns: int, host: str) -> events.TraceEvent:
        return events.Armed(time_ns, host, record.completion.cq, bool(record.a), self._callsite(record))

    def _notified(self, record: Any, time_ns: int, host: str) -> events.TraceEvent:
        return events.Notified(time_ns, host, record.completion.cq, self._callsite(record))

    def _packet(self, packet: Any) -> tuple[Any, ...]:
        what = packet.number, self._host(packet.source), PACKET_NAMES[packet.kind], _TRANSPORTS[packet.transport]
        lids = (0, 0) if packet.av.network else (packet.slid, packet.av.dlid)
        return *what, *lids, packet.src_qp, packet.dest_qp, packet.psn, packet.count, packet.length

    def _sent(self, record: Any, time_ns: int, host: str) -> events.TraceEvent:
        packet = record.packet
        traits: tuple[Any, ...] = packet.first, packet.last, packet.is_retry
        traits += (gid_text(bytes(packet.av.dgid)) if packet.av.network else None,)
        return events.PacketSent(time_ns, host, *self._packet(packet) + traits)

    def _delivered(self, record: Any, time_ns: int, host: str) -> events.TraceEvent:
        return events.PacketDelivered(time_ns, host, *(*self._packet(record.packet), record.qp))

    def _dropped(self, record: Any, time_ns: int, host: str) -> events.TraceEvent:
        reason: tuple[Any, ...] = CAUSE_NAMES[record.cause.code], self._why(record)
        return events.PacketDropped(time_ns, host, *self._packet(record.packet) + reason)

    def _retry(self, record: Any, time_ns: int, host: str) -> events.TraceEvent:
        reason = _RETRIES[record.b].lower()
        return events.Retry(time_ns, host, record.qp, record.a, reason, record.cause.attempts, self._why(record))

    def _qp_state(self, record: Any, time_ns: int, host: str) -> events.TraceEvent:
        old, new = QPState(record.a).name, QPState(record.b).name
        return events.QPStateChange(time_ns, host, record.qp, old, new, self._why(record))

    def _port_state(self, record: Any, time_ns: int, host: str) -> events.TraceEvent:
        on_switch = getattr(self._engine.node_names.get(record.node), "is_switch", False)
        return events.PortStateChange(time_ns, host, record.qp, PortState(record.a).name, record.b, on_switch)

    def _fault(self, record: Any, time_ns: int, host: str) -> events.TraceEvent:
        return events.FaultFired(time_ns, host, str(self._engine.rule_names[record.a]), record.packet.number)
