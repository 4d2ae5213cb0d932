"""The options that record a run."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import click

from ..fabric import Fabric, watch_new_fabrics

F = TypeVar("F", bound=Callable[..., Any])


def recording_options(command: F) -> F:
    command = click.option("--pcap", metavar="FILE", help="Capture the packets, for Wireshark.")(command)
    return click.option("--trace", metavar="FILE.jsonl", help="Write every event as a line of JSON.")(command)


@contextlib.contextmanager
def recording(trace: str | None, pcap: str | None, *, seed: int = 0, live: bool = False) -> Iterator[None]:
    """Record the fabrics that are made inside the block."""
    if trace is not None and pcap is not None and os.path.realpath(trace) == os.path.realpath(pcap):
        raise click.UsageError("--trace and --pcap name the same file")
    with contextlib.ExitStack() as stack:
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

        if trace is not None or pcap is not None:
            stack.enter_context(watch_new_fabrics(adopt))
        yield
