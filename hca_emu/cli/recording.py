"""The options that record a run."""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import click

from ..fabric import Fabric, watch_new_fabrics

F = TypeVar("F", bound=Callable[..., Any])


def recording_options(command: F) -> F:
    command = click.option("--timeline", metavar="FILE.html", help="Draw what happened, for a browser.")(command)
    command = click.option("--pcap", metavar="FILE", help="Capture the packets, for Wireshark.")(command)
    return click.option("--trace", metavar="FILE.jsonl", help="Write every event as a line of JSON.")(command)


def _require_distinct(**paths: str | None) -> None:
    given = {option: os.path.realpath(path) for option, path in paths.items() if path is not None}
    for one, other in itertools.combinations(given, 2):
        if given[one] == given[other]:
            raise click.UsageError(f"--{one} and --{other} name the same file")


@contextlib.contextmanager
def recording(
    trace: str | None, pcap: str | None, timeline: str | None, *, title: str, seed: int = 0, live: bool = False
) -> Iterator[list[str]]:
    """Record the fabrics that are made inside the block. What is added to the list heads the timeline page."""
    _require_distinct(trace=trace, pcap=pcap, timeline=timeline)
    story: list[str] = []
    with contextlib.ExitStack() as stack:
        if timeline is not None:
            from ..render.timeline import TimelineWriter

            page = stack.enter_context(contextlib.closing(TimelineWriter(timeline, title=title, story=story)))
            stack.enter_context(watch_new_fabrics(lambda fabric: fabric.trace.subscribe(page.add)))
        if trace is not None:
            from ..trace.jsonl import TraceWriter

            lines = stack.enter_context(contextlib.closing(TraceWriter(trace, seed=seed, live=live)))
            stack.enter_context(watch_new_fabrics(lambda fabric: fabric.trace.subscribe(lines.add)))
        if pcap is not None:
            from ..trace.pcap import CaptureWriter

            packets = stack.enter_context(contextlib.closing(CaptureWriter(pcap)))
            stack.enter_context(watch_new_fabrics(lambda fabric: fabric.trace.capture_with(packets)))

        def adopt(fabric: Fabric) -> None:
            fabric.engine.callers.python_is_users = False
            fabric.trace.start(keep=0)
            stack.callback(fabric.trace.close)

        if (trace, pcap, timeline) != (None, None, None):
            stack.enter_context(watch_new_fabrics(adopt))
        yield story
