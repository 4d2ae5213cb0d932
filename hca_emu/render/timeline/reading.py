"""Read events into a chart: word each one, say how much it matters, and join those that belong together."""

from collections.abc import Sequence

from ...trace import events
from .chart import SM_COLUMN, Chart, Item, Level, Track, fields_of
from .columns import Columns

_HOUSEKEEPING = ("_device", "_pd", "_cq", "_ah", "_channel", "_id", "_gid", "_pkey", "query_qp")
_ERROR_SUFFIXES = ("_ERR", "_FATAL")
_MANAGEMENT = ("SMI", "GSI")
_CM_REJ = (7, 0x12)
_MULTICAST_QPN = 0xFFFFFF


def read_chart(trace: Sequence[events.TraceEvent]) -> Chart:
    reader = _ChartBuilder(trace)
    for event in trace:
        reader.read(event)
    return reader.chart


class _ChartBuilder:
    """Each type of event has the method of its name. One that has none shows as its summary."""

    def __init__(self, trace: Sequence[events.TraceEvent]) -> None:
        self.chart = Chart(len(trace))
        self._columns = Columns(self.chart, trace)
        self._items = self.chart.items
        self._sendings: dict[int, Item] = {}  # by packet
        self._moves: dict[int, Item] = {}  # the last modify of each QP's track
        self._mads: set[tuple[object, ...]] = set()
        self._last_key: Item | None = None

    def read(self, event: events.TraceEvent) -> None:
        fields = {"type": event.type} | fields_of(event)
        del fields["time_ns"]
        item = Item(len(self._items), event.time_ns, self._columns.column(event.host), fields)
        item.explanation = fields.pop("explanation", None) or ""
        has_joined_another = getattr(self, f"_{event.type}", self._other)(event, item)
        if not has_joined_another:
            self._items.append(item)
            self._fold_repeat(item)

    def _fold_repeat(self, item: Item) -> None:
        last = self._last_key
        if item.likeness and last and (last.likeness, last.column) == (item.likeness, item.column):
            item.level = Level.ROUTINE
            last.repeats += 1
        elif item.level:
            self._last_key = item

    def _previous(self, item: Item, event_type: str) -> Item | None:
        """The item before, if it is of that type and in the same column."""
        last = self._items[-1] if self._items else None
        return last if last and last.fields["type"] == event_type and last.column == item.column else None

    def _about(self, item: Item, *tracks: Track | None) -> None:
        item.tracks += [track.number for track in tracks if track]

    def _other(self, event: events.TraceEvent, item: Item) -> None:
        item.label = event.summary

    # Calls and completions

    def _verb(self, event: events.VerbCall, item: Item) -> None:
        item.shape, item.likeness = "call", (event.verb, event.result is None and event.target, event.arguments)
        item.level = Level.ROUTINE if event.verb.endswith(_HOUSEKEEPING) else Level.KEY
        item.label = f"{event.verb} {event.target}"
        if isinstance(event.result, dict):
            item.likeness = None
            item.label += f" → {', '.join(f'{name} {value}' for name, value in event.result.items())}"
        elif event.result is not None:
            item.label = f"{event.verb} → {event.result}"
        if event.verb == "create_qp" and (qp := self._columns.qp_named(event.host, event.result, is_new=True)):
            qp.change(item.number, "RESET")
            item.likeness = None
        elif (qp := self._columns.qp_named(event.host, event.target)) and event.verb == "destroy_qp":
            qp.change(item.number, None)
        elif qp and "state" in event.arguments:
            item.label += f" to {event.arguments['state']}"
            self._moves[qp.number] = item
        self._about(item, qp)

    def _refused(self, event: events.Refused, item: Item) -> None:
        item.shape, item.level, item.label = "refusal", Level.ERROR, f"{event.verb} refused with {event.errno}"
        self._about(item, qp := self._columns.qp_named(event.host, event.explanation.partition("\n")[0]))
        if qp and qp.values[-1:] == [None] and event.verb == "destroy_qp":
            del qp.values[-1], qp.starts[-1]

    def _posted(self, event: events.Posted, item: Item) -> None:
        item.shape, item.label = "call", f"post {event.opcode}, {event.length} B"
        item.likeness = "posted", event.qp, event.opcode
        if event.queue != "shared":
            self._about(item, self._columns.qp(event.host, event.qp))

    def _completion(self, event: events.Completion, item: Item, verb: str) -> None:
        item.shape, item.likeness = "completion", (verb, event.qp, event.status, event.opcode)
        item.label = f"{verb} {event.opcode or f'{event.queue}: {event.status}'}"
        self._about(item, self._columns.qp(event.host, event.qp))

    def _queued(self, event: events.CompletionQueued, item: Item) -> None:
        self._completion(event, item, "completed")
        item.level = {"SUCCESS": Level.ROUTINE, "WR_FLUSH_ERR": Level.KEY}.get(event.status, Level.ERROR)

    def _polled(self, event: events.CompletionPolled, item: Item) -> None:
        self._completion(event, item, "polled")

    def _armed(self, event: events.Armed, item: Item) -> None:
        item.shape, item.label = "call", event.summary

    def _notified(self, event: events.Notified, item: Item) -> None:
        item.shape, item.label = "completion", event.summary

    # Packets

    def _packet(self, event: events.PacketEvent, item: Item) -> None:
        kind, target = event.kind.replace("_", " "), self._columns.target(event)
        item.label = f"{kind} PSN {event.psn}" + (f"+{event.count - 1}" if event.count > 1 else "")
        item.label += f", {event.length} B" if event.length else ""
        item.aim = self._columns.column(target)
        self._about(item, self._columns.qp(event.source, event.src_qp, event.transport))
        if target and event.dest_qp != _MULTICAST_QPN and not event.transport.startswith("XRC"):
            self._about(item, self._columns.qp(target, event.dest_qp))

    def _sent(self, event: events.PacketSent, item: Item) -> None:
        self._packet(event, item)
        item.shape = "resend" if event.retry else "mad" if event.transport in _MANAGEMENT else "send"
        item.label += " again" if event.retry else ""
        if event.kind.endswith("NAK"):
            item.level = Level.WARNING
        self._sendings[event.id] = item

    def _mad(self, event: events.MadSent, item: Item) -> bool:
        if (sending := self._sendings.get(event.id)) is None:
            item.label = event.summary
            return False
        sending.fields |= {name: item.fields[name] for name in ("name", "tid", "modifier", "status", "fields")}
        sending.label = event.name + (f", status {event.status:#x}" if event.status else "")
        identity = event.host, sending.aim, event.name, event.tid, repr(event.fields)
        if identity in self._mads:
            sending.shape, sending.label = "resend", f"{sending.label} again"
        self._mads.add(identity)
        if event.status or (event.mgmt_class, event.attribute) == _CM_REJ:
            sending.level = Level.WARNING
        return True

    def _follow(self, event: events.PacketEvent, item: Item) -> None:
        if event.id and (sending := self._sendings.get(event.id)):
            item.origin, item.aim, item.label = sending.number, sending.aim, sending.label
            item.tracks = sending.tracks.copy()
        else:
            self._packet(event, item)

    def _delivered(self, event: events.PacketDelivered, item: Item) -> None:
        self._follow(event, item)
        item.shape, item.label = "arrival", f"got {item.label}"
        receiver = self._columns.qp(event.host, event.qp, event.transport.replace("XRC_SEND", "XRC_RECV"))
        item.tracks = [receiver.number, item.tracks[0]]
        if item.origin >= 0 and receiver.number not in (sending := self._items[item.origin]).tracks:
            sending.tracks.append(receiver.number)

    def _dropped(self, event: events.PacketDropped, item: Item) -> None:
        self._follow(event, item)
        item.shape, item.level, item.label = "drop", Level.WARNING, f"dropped {item.label}"
        if (fault := self._previous(item, "fault")) and fault.fields["id"] == event.id:
            fault.level = Level.ROUTINE  # The drop names it.

    def _retry(self, event: events.Retry, item: Item) -> None:
        item.shape, item.level = "retry", Level.WARNING
        item.label = f"retry {event.attempt} from PSN {event.psn} ({event.reason})"
        self._about(item, self._columns.qp(event.host, event.qp))

    def _fault(self, event: events.FaultFired, item: Item) -> None:
        item.level, item.label = Level.WARNING, event.summary
        if event.id and (sending := self._sendings.get(event.id)):
            item.tracks = sending.tracks.copy()

    # States

    def _change(self, item: Item, track: Track, old: str | None, new: str) -> None:
        if old and not track.starts:
            track.change(0, old)
        track.change(item.number, new)
        item.shape, item.column = "state", track.column
        self._about(item, track)

    def _qp_state(self, event: events.QPStateChange, item: Item) -> None:
        qp = self._columns.qp(event.host, event.qp)
        self._change(item, qp, event.old, event.new)
        item.label = f"{qp.name} {event.old} → {event.new}"
        if (verb := self._moves.pop(qp.number, None)) and verb.fields["arguments"]["state"] == event.new:
            verb.level, item.origin = Level.ROUTINE, verb.number
        elif qp.diagram in _MANAGEMENT:
            item.level = Level.ROUTINE
        elif event.new in ("ERR", "SQE"):
            item.level = Level.ERROR

    def _port_state(self, event: events.PortStateChange, item: Item) -> None:
        port = self._columns.track("port", event.host, f"port {event.port}")
        port.diagram = "port"
        port.change(item.number, event.state)
        item.shape, item.label = "state", f"{port.name} {event.state}" + (f", LID {event.lid}" if event.lid else "")
        self._about(item, port)
        if event.lid:
            self._columns.give_lid(event.host, event.lid)
        if event.state == "DOWN" and len(port.starts) > 1:
            item.level = Level.WARNING
        elif item.column == SM_COLUMN or not event.time_ns:
            item.level = Level.ROUTINE

    def _sm_state(self, event: events.SMStateChange, item: Item) -> None:
        self._change(item, self._columns.track("sm", "", "SM"), event.old if event.time_ns else None, event.new)
        item.label = {"starting": "SM not up yet", "running": "SM starts"}.get(event.new, "SM stopped")
        if event.old == "stopped" and (stop := self._previous(item, "sm_state")) and stop.time_ns == item.time_ns:
            stop.level = Level.ROUTINE

    def _async_event(self, event: events.AsyncEventRaised, item: Item) -> None:
        item.shape, item.label = "completion", f"event {event.event} on {event.element}"
        self._about(item, self._columns.qp_named(event.host, event.element))
        if event.event.endswith(_ERROR_SUFFIXES):
            item.level = Level.WARNING if event.event == "PORT_ERR" else Level.ERROR
        elif not event.time_ns:
            item.level = Level.ROUTINE

    def _pool(self, event: events.PoolChange, item: Item) -> None:
        pool = self._columns.track("pool", event.host, event.pool)
        pool.limit = event.limit
        pool.change(item.number, event.used)
        item.level, item.label = Level.ROUTINE, event.summary

    # Words

    def _log(self, event: events.KernelLogLine, item: Item) -> bool:
        """Lines that are written together are one item."""
        block = self._previous(item, "log")
        if block and (block.time_ns, block.fields["level"]) == (item.time_ns, event.level):
            block.explanation = f"{block.explanation or block.label}\n{event.text}"
            return True
        item.shape, item.label = "log", item.fields.pop("text")
        item.level = Level.ERROR if event.level == "error" else Level.KEY
        return False

    def _finding(self, event: events.FindingReported, item: Item) -> None:
        item.level, item.label = Level.WARNING, f"finding: {event.name}"
        self._about(item, self._columns.qp_named(event.host, event.explanation))

    def _note(self, event: events.Note | events.Lost, item: Item) -> None:
        item.shape, item.label = "note", event.summary

    _lost = _note
