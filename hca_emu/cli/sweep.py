"""hca-emu sweep"""

import sys
from functools import partial
from typing import Any

import click

from ..errors.causes import counted
from ..explore.sweep import Sweep
from ..explore.sweep_command import run_trial
from ..faults.calls import errno_from
from ..faults.names import swept_calls
from .rerun import clear_progress, rerunning_command, show_progress, trials_of


@rerunning_command
@click.option("--also", multiple=True, metavar="CALLS", help="Fail these calls too, as in modify_qp,posts,allocations.")
@click.option("--errno", default="ENOMEM", metavar="NAME", help="The error that the calls fail with (default: ENOMEM).")
@click.option(
    "--per-site",
    type=click.IntRange(min=1),
    default=3,
    metavar="N",
    help="The most calls to fail at one call site (default: 3).",
)
@click.option("--persistent", is_flag=True, help="Once a process's verb has failed, it keeps failing.")
@click.option("-j", "--jobs", type=click.IntRange(1, 1024), default=1, metavar="N", help="Parallel runs (default: 1).")
def sweep(also: tuple[str, ...], errno: str, per_site: int, persistent: bool, jobs: int, **given: Any) -> None:
    """Fail each of COMMAND's creating verbs and rdma_cm calls in turn.

    Runs it once for each, and reports crashes, sanitizer reports, hangs and leaks in any process. The status is 1 if
    there are any, and 2 if COMMAND cannot be swept.
    """
    if jobs > 1 and (option := next((name for name in ("trace", "pcap", "timeline") if given[name]), None)):
        raise click.UsageError(f"with --jobs, several runs would write the file of --{option} at once")
    errno_from("sweep", errno)
    calls = swept_calls(also)
    with trials_of(given["command"], given["timeout"]) as reruns:
        swept = Sweep(partial(run_trial, reruns, calls, per_site), show_progress)
        for report in swept.fail_all(errno, persistent, jobs):
            clear_progress()
            click.echo(report + "\n")
    for call in swept.missed:
        click.echo(f"not failed, since it did not come again: {call}")
    found = len(swept.findings)
    failed = counted("call", len(swept.points) - len(swept.missed))
    click.echo(f"{failed} failed in turn: {counted('finding', found) if found else 'no findings'}")
    sys.exit(bool(found))
