"""hca-emu timeline"""

import os

import click

from ..errors import InputError
from ..render.timeline import write_timeline
from ..trace.jsonl import read_trace
from ..trace.output import require_distinct


@click.command()
@click.argument("trace", metavar="TRACE.jsonl")
@click.option("-o", "--output", metavar="FILE.html", help="Where to write the page (default: beside the trace).")
def timeline(trace: str, output: str | None) -> None:
    """Draw a file from --trace as a timeline page."""
    page = f"{os.path.splitext(trace)[0]}.html" if output is None else output
    try:
        require_distinct({"--output": page}, [trace])
    except InputError as error:
        raise click.UsageError(str(error)) from None
    write_timeline(read_trace(trace), page, title=os.path.basename(trace))
    click.echo(page)
