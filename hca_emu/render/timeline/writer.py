"""Collect events, and write the page."""

from collections import deque
from collections.abc import Iterable, Sequence

from ...trace import events
from ...trace.output import Output, Path

LATEST_EVENTS = 200_000
EARLIER_EVENTS = 20_000
_TITLE = "Timeline"
_TRAFFIC = (events.Posted, events.PacketEvent, events.MadSent, events.Armed, events.Notified, events.PoolChange)


def _is_traffic(event: events.TraceEvent) -> bool:
    if isinstance(event, events.Completion):
        return event.status in ("SUCCESS", "WR_FLUSH_ERR")
    return isinstance(event, _TRAFFIC) and not isinstance(event, events.PacketDropped)


class _Excerpt:
    """The latest events, after the first ones that were not plain traffic: the setting up, and the first trouble."""

    def __init__(self) -> None:
        self._earlier: list[events.TraceEvent] = []
        self._latest: deque[events.TraceEvent] = deque()
        self._left_out = 0

    def add(self, event: events.TraceEvent) -> None:
        self._latest.append(event)
        if len(self._latest) > LATEST_EVENTS:
            oldest = self._latest.popleft()
            if len(self._earlier) < EARLIER_EVENTS and not _is_traffic(oldest):
                self._earlier.append(oldest)
            else:
                self._left_out += 1

    def events(self) -> list[events.TraceEvent]:
        why = f"above this line, the page leaves out traffic and keeps up to {EARLIER_EVENTS:,} other events"
        gap = [events.Lost(self._latest[0].time_ns, "", self._left_out, why)] if self._left_out else []
        return [*self._earlier, *gap, *self._latest]

    def page(self, title: str, story: str | Sequence[str]) -> bytes:
        from .html import render

        return render(self.events(), title, story).encode(errors="replace")


class _Page(Output):
    noun = "timeline"
    # A long title may run past what is read.
    opening = r"<!doctype html>.*require-trusted-types-for.*<title>[^<]*( · hca-emu</title>|\Z)".encode()


class TimelineWriter(_Page):
    """The file is opened at once, so that a bad path is refused before the run, and is written on closing."""

    def __init__(self, path: Path, *, title: str = _TITLE, story: str | Sequence[str] = ()) -> None:
        super().__init__(path)
        self._title, self._story = title, story
        self._excerpt = _Excerpt()
        self.add = self._excerpt.add

    def close(self) -> None:
        try:
            if self.is_committed:
                self._write(self._excerpt.page(self._title, self._story))
        finally:
            super().close()


def write_timeline(
    trace: Iterable[events.TraceEvent], path: Path, *, title: str = _TITLE, story: str | Sequence[str] = ()
) -> None:
    """Write a trace as one HTML page, which needs no other file.

    Of a long trace it shows the latest 200,000 events, and up to 20,000 earlier ones that are not plain traffic.

    Args:
        trace: `fabric.trace`, `read_trace(file)` or any events.
        path: The file to write.
        title: The page's title.
        story: A text, or a list of steps, to head the page.

    Raises:
        TypeError: `trace` holds something other than events.
        OSError: The file cannot be written.
    """
    excerpt = _Excerpt()
    for event in trace:
        if not isinstance(event, events.TraceEvent):
            raise TypeError(f"cannot draw a {type(trace).__name__}: pass fabric.trace, or read_trace(file)")
        excerpt.add(event)
    content = excerpt.page(title, story)
    _Page(path).save(content)
