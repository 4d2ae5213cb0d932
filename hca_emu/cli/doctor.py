"""hca-emu doctor"""

import itertools
import sys
import textwrap

import click

from ..doctor import Severity, check_command, check_machine

_COLOURS = {Severity.OK: "green", Severity.NOTE: "yellow", Severity.PROBLEM: "red"}
_MARGIN = 9


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, type=click.UNPROCESSED, metavar="[PROGRAM [ARGUMENT]...]")
def doctor(command: tuple[str, ...]) -> None:
    """Check this machine, and that PROGRAM would not escape a run.

    PROGRAM is only read, never run. The status is 1 if there is a problem.
    """
    levels = set()
    for level, text, fix in itertools.chain(check_machine(), check_command(command) if command else ()):
        levels.add(level)
        words = textwrap.indent(click.format_filename(f"{text}\nFix: {fix}" if fix else text), " " * _MARGIN)
        click.echo(click.style(level.ljust(_MARGIN), fg=_COLOURS[level]) + words[_MARGIN:])
    sys.exit(Severity.PROBLEM in levels)
