"""hca-emu diagnose"""

import json
from typing import BinaryIO

import click

from ..host import dumps


@click.command()
@click.argument("kernel_log", type=click.File("rb"))
@click.option("--json", "as_json", is_flag=True, help="Print a list with one object for each dump.")
def diagnose(kernel_log: BinaryIO, as_json: bool) -> None:
    """Explain a kernel log's page allocation failures and OOM kills.

    It reads dmesg, syslog or journal output, also as quoted and rewrapped in mail. Give - for standard input.
    """
    log = dumps.read_log(kernel_log)
    diagnoses = dumps.diagnose(log)
    if as_json:
        click.echo(json.dumps([diagnosis.to_json() for diagnosis in diagnoses], indent=2))
    elif diagnoses:
        reports = (f"Dump {number} of {len(diagnoses)}: {report}" for number, report in enumerate(diagnoses, 1))
        click.echo("\n\n".join(reports))
    if not diagnoses:
        no_dump = "The log's text has no page allocation failure, OOM kill or Mem-Info dump."
        click.echo(no_dump if log.strip() else "The log is empty.", err=as_json)
