"""hca-emu ctl"""

import json
from typing import Any

import click

from ..live.client import control


def _change(command: str, **arguments: object) -> None:
    control(command, **arguments)
    while control("settling"):  # the SM takes a fraction of a millisecond
        pass


@click.group()
def ctl() -> None:
    """Change or inspect the fabric, from inside `hca-emu run`.

    A change is in effect when the command returns.
    """


@ctl.command()
@click.argument("host")
@click.argument("state", type=click.Choice(["down", "up"], case_sensitive=False))
def link(host: str, state: str) -> None:
    """Unplug HOST's cables, or plug them in again."""
    _change("link", host=host, up=state == "up")


@ctl.command()
@click.argument("action", type=click.Choice(["start", "stop"], case_sensitive=False))
def sm(action: str) -> None:
    """Start or stop the built-in subnet manager."""
    _change("sm", running=action == "start")


@ctl.command()
@click.argument("host")
@click.argument("action", type=click.Choice(["fail", "remove"], case_sensitive=False))
def device(host: str, action: str) -> None:
    """Give HOST's device a fatal error, or hot-remove it."""
    _change("device", host=host, remove=action == "remove")


@ctl.command()
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def status(as_json: bool) -> None:
    """Show the hosts, their ports, and what each process holds."""
    report = control("status")
    if as_json:
        click.echo(json.dumps(report, indent=2))
        return
    click.echo(f"subnet manager: {report['sm']}")
    for host in report["hosts"]:
        _show_host(host)


def _show_host(host: dict[str, Any]) -> None:
    click.echo(host["name"])
    for hca in host["devices"]:
        click.echo(f"  {hca['name']} ({hca['profile']}{', failed' if hca['failed'] else ''})")
        for port in hca["ports"]:
            click.echo(f"    port {port['number']}: {port['state']}, LID {port['lid']}")
    for process in host["processes"]:
        held = ", ".join(f"{count} {kind}" for kind, count in process["objects"].items())
        click.echo(f"  {process['name']}[{process['pid']}]: {held or 'nothing'}")
        for qp in process["qps"]:
            click.echo(f"    {qp['type']} QP {qp['qp_num']:#x}: {qp['state']}")
