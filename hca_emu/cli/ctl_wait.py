"""hca-emu ctl wait"""

from typing import Any

import click

from ..runner.client import Client

_timeout = click.option(
    "--timeout",
    type=click.FloatRange(0, 1e9),
    default=30,
    metavar="SECONDS",
    help="Give up after this long (default: 30).",
)
_while = click.option(
    "--while", "pids", type=click.IntRange(1), multiple=True, metavar="PID", help="Give up if this process ends."
)
_host = click.option("--host", metavar="NAME", help="Only on this host.")
_program = click.option("--program", metavar="NAME", help="Only in processes of this name.")
_count = click.option(
    "--count", type=click.IntRange(min=1), default=1, metavar="N", help="Wait for this many (default: 1)."
)


@click.group()
def wait() -> None:
    """Wait for a condition. If the timeout comes first, print the present state and exit with 1."""


@wait.command()
@click.argument("port", type=click.IntRange(1, 65535), required=False)
@click.option("--tcp", is_flag=True, help="Wait for a TCP listener instead, such as a program's side channel.")
@_host
@_while
@_timeout
def listener(**arguments: Any) -> None:
    """Wait until an rdma_cm id listens, on PORT or on any."""
    Client().wait("listener", **arguments)


@wait.command()
@click.argument("state")
@_count
@_host
@_program
@_while
@_timeout
def qp(**arguments: Any) -> None:
    """Wait until a program's QP is in STATE, such as RTS."""
    Client().wait("qp", **arguments)


@wait.command()
@click.argument("name", metavar="VERB")
@_count
@_host
@_program
@_while
@_timeout
def call(**arguments: Any) -> None:
    """Wait until VERB has been called since the run began."""
    Client().wait("call", **arguments)


@wait.command()
@click.argument("state", default="ACTIVE")
@_host
@_while
@_timeout
def port(**arguments: Any) -> None:
    """Wait until each host's port is in STATE (default: ACTIVE)."""
    Client().wait("port", **arguments)


@wait.command()
@click.argument("number", type=int)
@_count
@_while
@_timeout
def fault(**arguments: Any) -> None:
    """Wait until the fault that `ctl fault` gave NUMBER has fired."""
    Client().wait("fault", **arguments)
