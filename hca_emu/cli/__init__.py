"""The hca-emu command. Each subcommand is the function of its own name, in a module that is imported when needed."""

import importlib
from typing import Any

import click

_COMMANDS = ("ctl", "diagnose", "doctor", "explore", "learn", "profile", "repro", "run", "states", "sweep", "timeline")


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = getattr(importlib.import_module(f".{cmd_name}", __name__), cmd_name)
        return command

    def invoke(self, ctx: click.Context) -> Any:
        """The package reports bad input as ValueError and refusals as OSError, in words meant for the user."""
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly
        except (OSError, ValueError) as error:
            raise click.ClickException(str(error)) from error


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="hca-emu")
def main() -> None:
    """A software InfiniBand and RoCE HCA: test RDMA code with no hardware, root or kernel module."""
