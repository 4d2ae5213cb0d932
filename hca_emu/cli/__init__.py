"""The hca-emu command. Each subcommand is the function of its own name, in a module that is imported when needed."""

import importlib
import re
import sys
from typing import Any, NoReturn

import click

_COMMANDS = ("ctl", "diagnose", "doctor", "explore", "learn", "profile", "repro", "run", "states", "sweep", "timeline")


def _exit_with_internal_error(error: Exception) -> NoReturn:
    import traceback

    from ..errors.internal import INTERNAL_ERROR, InternalError

    if isinstance(error, InternalError) and error.__cause__ is None:
        click.echo(error, err=True)
    else:
        traceback.print_exception(error.__cause__ if isinstance(error, InternalError) else error)
        click.echo("hca-emu: internal error. This is a fault in hca-emu, not in your program.", err=True)
    sys.exit(INTERNAL_ERROR)


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = getattr(importlib.import_module(f".{cmd_name}", __name__), cmd_name)
        return command

    def invoke(self, ctx: click.Context) -> Any:
        """The package reports bad input as InputError and refusals as OSError, in words meant for the user."""
        try:
            return super().invoke(ctx)
        except (BrokenPipeError, click.ClickException, click.Abort, click.exceptions.Exit, EOFError):
            raise  # for click to handle
        except Exception as error:
            from ..errors import InputError

            if isinstance(error, OSError | InputError):
                raise click.ClickException(re.sub(r"^\[Errno \d+\] ", "", str(error))) from error
            _exit_with_internal_error(error)


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="hca-emu")
def main() -> None:
    """A software InfiniBand and RoCE HCA: test RDMA code with no hardware, root or kernel module."""
