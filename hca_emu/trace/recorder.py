"""The events that come from Python and not from the engine. Trace.recorder is one of these while the trace is on."""

from collections.abc import Callable, Mapping

from .._engine import Cause
from .._engine.enums import EventType
from ..sim import Scheduler
from . import events
from .callers import Site
from .records import Decoder, short_callsite


class Recorder:
    def __init__(self, scheduler: Scheduler, decoder: Decoder, add: Callable[[events.TraceEvent], None]) -> None:
        self._scheduler = scheduler
        self._decoder = decoder
        self._add = add

    def _record(self, kind: Callable[..., events.TraceEvent], host: object, *fields: object) -> None:
        self._add(kind(self._scheduler.now_ns - self._scheduler.started_ns, str(host), *fields))

    def _here(self) -> str | None:
        return short_callsite(self._decoder.callers.here())

    def verb(
        self, host: object, process: object, name: str, target: str, arguments: Mapping[str, object], result: object
    ) -> None:
        self._record(events.VerbCall, host, str(process), name, target, arguments, result, self._here())

    def refused(self, host: object, name: str, code: str, explanation: str) -> None:
        self._record(events.Refused, host, name, code, explanation, self._here())

    def async_event(self, device: object, kind: EventType, element: object, explanation: str, cause: Cause) -> None:
        shown = self._decoder.without_address(explanation, cause) if cause.code else None
        self._record(events.AsyncEventRaised, device, kind.name, str(element), shown)

    def device_event(self, device: object, kind: EventType, element: object) -> None:
        self._record(events.AsyncEventRaised, device, kind.name, str(element), None)

    def pool(self, host: object, name: str, used: int, limit: int) -> None:
        self._record(events.PoolChange, host, name, used, limit)

    def log(self, host: object, text: str, level: str) -> None:
        self._record(events.KernelLogLine, host, text, level)

    def sm_state(self, old: str, new: str) -> None:
        self._record(events.SMStateChange, "", old, new)

    def fault(self, host: object, fault: object) -> None:
        self._record(events.FaultFired, host, str(fault), None)

    def finding(self, host: object, name: str, explanation: str, site: Site) -> None:
        self._record(events.FindingReported, host, name, explanation, short_callsite(site))

    def note(self, host: object, text: str) -> None:
        self._record(events.Note, host, text)
