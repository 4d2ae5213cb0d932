"""Describes a failing schedule in a screenful: each deviation, what it let happen first, and the failure."""

import itertools
import traceback
from collections.abc import Iterator
from typing import NamedTuple

from ..errors.causes import counted
from ..fabric import Fabric
from ..sim.explored import LIBRARY_TIMER, ChoiceKind
from ..trace import events
from ..trace.callsites import CallSite, is_test_runners, is_users
from .replays import Replay
from .schedule import Deviation

_MEANWHILE_LINES = 8  # shared among the deviations
_MAX_DEVIATIONS = 8
_ERROR_LINES = 4
_LOG_LINES = 10
_EVENT_LINES = 12
_UNITS = ((10**9, "s"), (10**6, "ms"), (10**3, "µs"), (1, "ns"))
_MINOR = ("starts", "wakes up", "calls wait_cq", "takes a lock")
_NOTABLE = (events.PortStateChange, events.AsyncEventRaised, events.KernelLogLine)
_CLOSING = ("close_", "destroy_", "dealloc_", "dereg_", "free_")


class _StoryStep(NamedTuple):
    time_ns: int
    text: str
    is_minor: bool


def duration(ns: int) -> str:
    size, unit = next((unit for unit in _UNITS if ns >= unit[0]), _UNITS[0])
    return f"{ns / size:.7g} {unit}"


def _describe(run: Replay, deviation: Deviation) -> str:
    point, late = deviation.point, duration(deviation.delay_ns)
    if point.kind is ChoiceKind.RANGE:
        low_ns = int(point.what)
        recurs = any(later.who == point.who for later in run.points[deviation.position + 1 :])
        opening = f"From {duration(point.time_ns - low_ns)} on" if recurs else f"At {duration(point.time_ns - low_ns)}"
        limits = f"{duration(low_ns)} to {duration(low_ns + point.most_ns)}"
        return f"{opening}, {point.who} takes {duration(low_ns + deviation.delay_ns)}, of {limits}."
    if point.kind is ChoiceKind.TASK:
        what = f"{point.who} is held up for {late} as it {point.what}"
    elif point.kind is ChoiceKind.FAULT:
        what = f"{point.who} strikes {point.what}"
    elif point.kind is ChoiceKind.PACKET:
        what = f"the {point.what} {point.who} is {late} late"
    else:
        what = f"{point.who} is {late} late"
    return f"At {duration(point.time_ns)}, {what}."


def _steps(run: Replay, deviation: Deviation, notable: list[events.TraceEvent]) -> list[_StoryStep]:
    """What happened during a deviation's delay, and so overtook what was delayed."""
    since_ns, start = deviation.point.time_ns, deviation.position + 1
    until_ns, put_off = since_ns + deviation.delay_ns, {other.position for other in run.deviations}
    steps = []
    for position, point in enumerate(run.points[start:], start):
        if not since_ns <= point.time_ns < until_ns or position in put_off or point.what.startswith("returns"):
            continue
        if point.kind is ChoiceKind.PACKET and point.what != "MAD":
            steps.append(_StoryStep(point.time_ns, f"the {point.what} {point.who} goes through", point.what == "ACK"))
        elif point.kind in (ChoiceKind.TASK, ChoiceKind.TIMER) and not point.who.startswith(LIBRARY_TIMER):
            text = f"{point.who} {point.what}" + (
                f", {callsite}: {callsite.source}" if (callsite := run.callsites[position]) else ""
            )
            steps.append(_StoryStep(point.time_ns, text, point.what in _MINOR))
    steps += (
        _StoryStep(event.time_ns, f"on {event.host}: {event.summary}", False)
        for event in notable
        if since_ns < event.time_ns < until_ns
    )
    return sorted(steps, key=lambda step: step.time_ns)


def _meanwhile(steps: list[_StoryStep], room: int) -> Iterator[str]:
    """If there are too many steps, keep the last: the delay was shrunk until it only just covered them."""
    if len(steps) > room:
        steps = [step for step in steps if not step.is_minor] or steps
    runs = ((text, len(list(same))) for text, same in itertools.groupby(step.text for step in steps))
    lines = [f"{text} ({count} times)" if count > 1 else text for text, count in runs]
    if len(lines) > room:
        lines[: 1 - room] = [f"{len(lines) - room + 1} other steps, then"]
    yield from (f"   {'meanwhile' if index == 0 else '':9} {line}" for index, line in enumerate(lines))


def _failure(error: BaseException) -> Iterator[str]:
    first, *rest = f"{type(error).__name__}: {error}".removesuffix(": ").splitlines()[:_ERROR_LINES]
    frames = [
        CallSite(frame.filename, frame.lineno or 0, frame.name)
        for frame in traceback.extract_tb(error.__traceback__)
        if is_users(frame.filename) and not is_test_runners(frame.filename)
    ]
    yield f"Then {first}"
    yield from (f"   {line.strip()}" for line in rest)
    yield from (f"     {callsite}: {callsite.source}" for callsite in frames[-1:])


def story(run: Replay, fabric: Fabric, error: BaseException) -> str:
    if not run.deviations:
        return "\n".join(["It fails on the plain schedule.", *_failure(error)])
    notable: list[events.TraceEvent] = [
        event
        for event in fabric.trace.recorded()
        if isinstance(event, events.MadSent) or (isinstance(event, _NOTABLE) and event.host in fabric.hosts)
    ]
    lines = [f"It fails with {counted('deviation', len(run.deviations))} from the plain schedule:"]
    for number, deviation in enumerate(run.deviations[:_MAX_DEVIATIONS], 1):
        lines.append(f"{number}. {_describe(run, deviation)}")
        if callsite := run.callsites[deviation.position]:
            lines.append(f"     {callsite}: {callsite.source}")
        if deviation.point.kind is not ChoiceKind.FAULT:
            lines += _meanwhile(_steps(run, deviation, notable), max(2, _MEANWHILE_LINES // len(run.deviations)))
    if len(run.deviations) > _MAX_DEVIATIONS:
        lines.append(f"... and {len(run.deviations) - _MAX_DEVIATIONS} more.")
    return "\n".join([*lines, *_failure(error)])


def _last_events(fabric: Fabric) -> list[events.TraceEvent]:
    """Leaves out the closing verbs that ran as the exception unwound."""
    recorded = [event for event in fabric.trace.recorded() if not isinstance(event, events.PoolChange)]
    while recorded and isinstance(recorded[-1], events.VerbCall) and recorded[-1].verb.startswith(_CLOSING):
        recorded.pop()
    return recorded[-_EVENT_LINES:]


def last_activity(fabric: Fabric) -> dict[str, str]:
    """The last events and each kernel log's last lines, by title."""
    sections = {"last events": "\n".join(map(str, _last_events(fabric)))}
    for host in fabric.hosts.values():
        sections[f"kernel log of {host}"] = "\n".join(map(str, list(host.log)[-_LOG_LINES:]))
    return {title: text for title, text in sections.items() if text}
