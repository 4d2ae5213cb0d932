"""A fabric's trace. The engine keeps raw records, and they become events only when somebody reads them."""

import atexit
import contextlib
import functools
from collections import deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from .._engine.raw import ffi, lib
from ..errors import check_range
from ..sim import Scheduler
from .callers import Callers
from .output import Path

if TYPE_CHECKING:
    from .events import TraceEvent
    from .pcap import CaptureWriter
    from .recorder import Recorder
    from .records import Decoder, MadReader

E = TypeVar("E", bound="TraceEvent")

DEFAULT_KEEP = 100_000
_UNREAD_MARKS = 8192  # more than the engine lets wait beyond `keep`
_LIVE_BATCH = 256  # records that the supervisor reads before it looks at its other work
_MARK, _CAPTURED, _LOST = lib.HCA_RECORD_SUPERVISOR, lib.HCA_RECORD_CAPTURED, lib.HCA_RECORD_LOST


class Writer(Protocol):
    def add(self, event: "TraceEvent") -> None: ...

    def commit(self) -> None: ...

    def close(self) -> None: ...


class Trace:
    """What has happened on a fabric: `fabric.trace`.

    It is off until it is started, and changes nothing in virtual time.

    Iterating gives the kept events, oldest first, after a `Lost` if there were earlier ones. That and `str()` work
    after the fabric is closed, and raise `RuntimeError` if the trace was never started.
    """

    def __init__(self, scheduler: Scheduler, read_mad: "MadReader") -> None:
        self._scheduler = scheduler
        self._engine = scheduler.engine
        self._read_mad = read_mad
        self.callers = Callers(scheduler)
        self.recorder: Recorder | None = None  # while it is on
        self._keep: int | None = None  # None until it is first started
        self._kept: deque[TraceEvent] = deque()
        self._forgotten = 0
        self._marked: deque[tuple[int, TraceEvent]] = deque()  # see _mark()
        self._marks = 0
        self._listeners: list[Callable[[TraceEvent], object]] = []
        self._captures: list[CaptureWriter] = []
        self._files = contextlib.ExitStack()  # those that close with it
        self._is_reading = self._stands_by = False
        self._error: BaseException | None = None

    def __repr__(self) -> str:
        return f"<Trace: {'on' if self.on else 'off'}>"

    # Starting and stopping

    @property
    def on(self) -> bool:
        """Whether it is recording."""
        return self.recorder is not None and not self._stands_by

    def start(self, keep: int | None = None) -> None:
        """Record from now on, and keep the latest `keep` events in memory, by default 100,000.

        Files and subscribers get all the events.
        """
        from .recorder import Recorder

        self.flush()
        if self._stands_by:
            self.clear()
            self._keep, self._stands_by = None, False
        if keep is not None or self._keep is None:
            self._keep = check_range("start the trace", "keep", DEFAULT_KEEP if keep is None else keep, 0, 10**7)
        self._forget_oldest()
        self._marked = deque(self._marked, self._keep + _UNREAD_MARKS)
        self._configure(on=True)
        self.recorder = Recorder(self._scheduler, self._decoder, self._mark)
        self.callers.note_every_post()

    def stand_by(self, keep: int) -> None:
        """Record for the report of a failed test alone. To the test, the trace is off until it starts it.

        :meta private:
        """
        if not self.on:
            self.start(keep)
            self._stands_by = True

    def recorded(self) -> list["TraceEvent"]:
        """All that it has kept, while standing by too, after a Lost if there was more.

        :meta private:
        """
        from .events import Lost

        self.flush()
        events = list(self._kept)
        if self._forgotten:
            events.insert(0, Lost(events[0].time_ns if events else 0, "", self._forgotten, "only the latest are kept"))
        return events

    def stop(self) -> None:
        """Stop recording. What was recorded stays."""
        if self.recorder is not None:
            self.recorder = None
            self._configure(on=False)

    def _configure(self, on: bool) -> None:
        keep = 0 if self._listeners or self._captures else self._keep
        options = ffi.new("struct hca_trace_options *", (on, bool(self._captures), keep, self._spill))
        lib.hca_trace_configure(self._engine.actor, options)

    def subscribe(self, listener: Callable[["TraceEvent"], object]) -> None:
        """Start, and pass every later event to `listener`, in batches and at the latest on `flush`.

        The listener must not call verbs. Its exception is raised by the next flush.
        """
        self.flush()
        self._listeners.append(listener)
        self.start()

    def write(self, path: Path) -> None:
        """Start, and write every later event to a file of JSON lines, which is complete once the fabric is closed.

        If the file cannot be written to the end, the run goes on, and closing raises `OSError`.
        """
        self._engine.require_open("write a trace")
        self.record_to(trace=path)

    def capture(self, path: Path) -> None:
        """Start, and write every later packet to a pcap file, which is complete once the fabric is closed."""
        self._engine.require_open("capture packets")
        self.record_to(pcap=path)

    def record_to(self, *others: Writer, trace: Path | None = None, pcap: Path | None = None) -> None:
        """Start, and write to these until the fabric is closed. If one is refused, no file is changed.

        :meta private:
        """
        writers, captures = list(others), []
        with contextlib.ExitStack() as opened:
            for writer in others:
                opened.callback(writer.close)
            if trace is not None:
                from .jsonl import TraceWriter

                writers.append(TraceWriter(trace, seed=self._scheduler.seed, virtual_time=self._engine.virtual_time))
                opened.callback(writers[-1].close)
            if pcap is not None:
                from .pcap import CaptureWriter

                captures.append(opened.enter_context(contextlib.closing(CaptureWriter(pcap))))
            self._files.push(opened.pop_all())
        atexit.register(self.close)
        for writer in writers:
            writer.commit()
            self.subscribe(writer.add)
        for capture in captures:
            capture.commit()
            self.capture_with(capture)

    def capture_with(self, writer: "CaptureWriter") -> None:
        """:meta private:"""
        self.flush()
        writer.begin(self._engine.is_ethernet)
        self._captures.append(writer)
        self.start()

    def close(self) -> None:
        """Finish its files. Closing the fabric does this."""
        if self._keep is None or self._engine.closed:
            return
        atexit.unregister(self.close)
        self.stop()
        with self._files:
            self._files.callback(self._listeners.clear)
            self._files.callback(self._captures.clear)
            self.flush()

    def note(self, text: str, host: object = "") -> None:
        """Put words of your own into the trace, if it is on."""
        if recorder := self.recorder:
            recorder.note(host, str(text))

    # Reading

    def __iter__(self) -> Iterator["TraceEvent"]:
        if self._keep is None or self._stands_by:
            raise RuntimeError("the trace is off: make the fabric with trace=True, or call fabric.trace.start() first")
        return iter(self.recorded())

    def __str__(self) -> str:
        return "\n".join(map(str, self))

    def of(self, kind: type[E], /, **fields: object) -> list[E]:
        """Return the kept events of one type whose fields have these values, as in `of(PacketDropped, host="b")`."""
        if unknown := [name for name in fields if not hasattr(kind, name)]:
            raise TypeError(f"{kind.__name__} has no field {unknown[0]!r}; it has {', '.join(kind.__match_args__)}")
        found = (event for event in self if isinstance(event, kind))
        return [event for event in found if all(getattr(event, name) == value for name, value in fields.items())]

    def tail(self, count: int = 20) -> list["TraceEvent"]:
        """Return the latest `count` events."""
        return list(deque(self, count))

    def clear(self) -> None:
        """Forget the events so far."""
        self.flush()
        self._kept.clear()
        self._forgotten = 0

    def flush(self) -> None:
        """Read what the engine has recorded, and pass it to the listeners and files."""
        if self._keep is not None and not self._engine.closed:
            # Live programs may be adding records as fast as these are read.
            self._read(self._keep + _UNREAD_MARKS)
        if self._error is not None:
            error, self._error = self._error, None
            raise error

    def read_soon(self) -> None:
        """Live: programs have added records.

        :meta private:
        """
        if not self.on:
            return
        if self._listeners or self._captures or not self._keep:
            self._scheduler.call_later(0, self._read_batch, background=True)
        else:
            lib.hca_trace_trim(self._engine.actor)

    def _read_batch(self) -> None:
        if not self._read(_LIVE_BATCH):
            self.read_soon()

    @functools.cached_property
    def _decoder(self) -> "Decoder":
        from .records import Decoder

        return Decoder(self._engine, self.callers, self._scheduler.started_ns, self._read_mad)

    @functools.cached_property
    def _spill(self) -> Any:
        """The engine calls this in the middle of its work, where no exception can pass."""
        return ffi.callback("void(void)", self._read_all, onerror=lambda kind, error, _: self._scheduler.fail(error))

    def _read_all(self) -> None:
        self._read(_UNREAD_MARKS)

    @functools.cached_property
    def _buffers(self) -> tuple[Any, Any]:
        return ffi.new("struct hca_record *"), ffi.new("uint8_t[]", lib.HCA_TRACE_PAYLOAD)

    def _mark(self, event: "TraceEvent") -> None:
        """Keep an event from Python in order with the engine's: it waits here until its numbered record is read."""
        self._marks += 1
        self._marked.append((self._marks, event))
        lib.hca_trace_mark(self._engine.actor, self._marks)

    def _read(self, most: int) -> bool:
        """True if no record is left."""
        if self._is_reading:
            return True
        self._is_reading = True
        self._decoder.forget_names()
        actor, (record, array) = self._engine.actor, self._buffers
        payload = ffi.buffer(array)
        try:
            for _ in range(most):
                if not lib.hca_trace_next(actor, record, array):
                    return True
                self._take(record, payload)
            return False
        finally:
            self._is_reading = False
            self._forget_oldest()

    def _take(self, record: Any, payload: Any) -> None:
        kind = record.kind
        if kind == _MARK:
            while self._marked[0][0] < record.a:
                self._marked.popleft()
            self._publish(self._marked.popleft()[1])
        elif kind == _CAPTURED:
            for writer in self._captures:
                writer.add(record.time_ns - self._scheduler.started_ns, record.packet, payload[: record.payload_bytes])
        elif kind == _LOST and record.b:
            self._forgotten += len(self._kept) + record.a
            self._kept.clear()
        elif kind == _LOST or self._listeners or self._keep:
            self._publish(event := self._decoder.decode(record))
            if record.payload_bytes:
                self._publish(self._decoder.mad(event, payload[: record.payload_bytes]))
            for writer in self._captures if kind == _LOST else ():
                writer.note_loss()

    def _publish(self, event: "TraceEvent") -> None:
        self._kept.append(event)
        for listener in self._listeners:
            try:
                listener(event)
            except Exception as error:
                self._error = self._error or error

    def _forget_oldest(self) -> None:
        for _ in range(len(self._kept) - (self._keep or 0)):
            self._kept.popleft()
            self._forgotten += 1
