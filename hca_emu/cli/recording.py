"""The options that record a run."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import click

from ..fabric import Fabric, watch_new_fabrics
from ..trace.output import Output
from .config import check_outputs

F = TypeVar("F", bound=Callable[..., Any])
W = TypeVar("W", bound=Output)


def recording_options(command: F) -> F:
    command = click.option("--timeline", metavar="FILE.html", help="Draw what happened, for a browser.")(command)
    command = click.option("--pcap", metavar="FILE", help="Capture the packets, for Wireshark.")(command)
    return click.option("--trace", metavar="FILE.jsonl", help="Write every event as a line of JSON.")(command)


class Recording:
    """Until commit(), the files keep what they held. What is added to `story` heads the timeline page."""

    def __init__(self) -> None:
        self.story: list[str] = []
        self.files: list[Output] = []

    def commit(self) -> None:
        for file in self.files:
            file.commit()


@contextlib.contextmanager
def recording(
    trace: str | None, pcap: str | None, timeline: str | None, *, title: str, seed: int = 0, virtual_time: bool = True
) -> Iterator[Recording]:
    """Record the fabrics that are made inside the block."""
    check_outputs()
    recorded = Recording()
    with contextlib.ExitStack() as stack:

        def own(file: W) -> W:
            recorded.files.append(stack.enter_context(contextlib.closing(file)))
            return file

        if timeline is not None:
            from ..render.timeline import TimelineWriter

            page = own(TimelineWriter(timeline, title=title, story=recorded.story))
            stack.enter_context(watch_new_fabrics(lambda fabric: fabric.trace.subscribe(page.add)))
        if trace is not None:
            from ..trace.jsonl import TraceWriter

            lines = own(TraceWriter(trace, seed=seed, virtual_time=virtual_time))
            stack.enter_context(watch_new_fabrics(lambda fabric: fabric.trace.subscribe(lines.add)))
        if pcap is not None:
            from ..trace.pcap import CaptureWriter

            packets = own(CaptureWriter(pcap))
            stack.enter_context(watch_new_fabrics(lambda fabric: fabric.trace.capture_with(packets)))

        def adopt(fabric: Fabric) -> None:
            fabric.trace.callers.python_is_users = False
            fabric.trace.start(keep=0)
            stack.callback(fabric.trace.close)

        if recorded.files:
            stack.enter_context(watch_new_fabrics(adopt))
        yield recorded
