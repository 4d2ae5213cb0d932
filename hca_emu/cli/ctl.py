"""hca-emu ctl"""

import json
from typing import Any

import click

from ..runner.client import Client
from .ctl_fault import fault
from .ctl_wait import wait


@click.group(commands=[fault, wait])
def ctl() -> None:
    """Change or inspect the fabric, from inside `hca-emu run`.

    A change is in effect when the command returns.
    """


@ctl.command()
@click.argument("name")
@click.argument("state", type=click.Choice(["down", "up"], case_sensitive=False))
@click.option("--to", metavar="NAME", help="Only the cables that lead to this host or switch.")
def link(name: str, state: str, to: str | None) -> None:
    """Unplug NAME's cables, or plug them in again. NAME is HOST, HOST/DEVICE or SWITCH, with :PORT for one port."""
    Client().change("link", name=name, up=state == "up", to=to)


@ctl.command()
@click.argument("action", type=click.Choice(["start", "stop", "restart", "reregister"], case_sensitive=False))
@click.option("--on", metavar="NAME", help="Run the SM on this host, port or switch.")
@click.option("--reassign-lids", is_flag=True, help="Give every port another LID.")
def sm(action: str, on: str | None, reassign_lids: bool) -> None:
    """Start, stop or restart the built-in subnet manager, or have it ask clients to re-register."""
    if (on is not None or reassign_lids) and action not in ("start", "restart"):
        raise click.UsageError("--on and --reassign-lids go with start or restart")
    Client().change("sm", action=action, on=on, reassign_lids=reassign_lids)


@ctl.command()
@click.argument("name")
@click.argument("action", type=click.Choice(["add", "remove"], case_sensitive=False))
@click.argument("ip")
def address(name: str, action: str, ip: str) -> None:
    """On RoCE: add an IP address to NAME's first port, or remove one. Its GIDs follow."""
    Client().change("address", name=name, add=action == "add", address=ip)


@ctl.command()
@click.argument("name")
@click.argument("size", type=int, metavar="BYTES")
def mtu(name: str, size: int) -> None:
    """On RoCE: set the Ethernet MTU of NAME's first port."""
    Client().change("mtu", name=name, mtu=size)


@ctl.command()
@click.argument("host")
@click.argument("action", type=click.Choice(["fail", "remove"], case_sensitive=False))
def device(host: str, action: str) -> None:
    """Give HOST's device a fatal error, or hot-remove it."""
    Client().change("device", host=host, remove=action == "remove")


@ctl.command()
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def status(as_json: bool) -> None:
    """Show the hosts, their ports, what each process holds, and each QP's queues and errors."""
    report = Client().ask("status")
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
            link = f"Ethernet, MTU {port['mtu']}" if "mtu" in port else f"LID {port['lid']}"
            click.echo(f"    port {port['number']}: {port['state']}, {link}")
            for entry in port.get("gids", ()):
                click.echo(f"      GID {entry['index']}: {entry['gid']}, {entry['type']}")
    for process in host["processes"]:
        held = ", ".join(f"{count} {kind}" for kind, count in process["objects"].items())
        click.echo(f"  {process['name']}[{process['pid']}]: {held or 'nothing'}")
        for qp in process["qps"]:
            _show_qp(qp)


def _show_qp(qp: dict[str, Any]) -> None:
    peer = ""
    if far := qp["peer"]:
        where = far.get("gid") or f"LID {far['lid']}"
        peer = f", to QP {far['qp_num']:#x} at {where}"
    click.echo(f"    {qp['type']} QP {qp['qp_num']:#x}: {qp['state']}{peer}")
    sends = f"sends {qp['sends_queued']} of {qp['max_send_wr']} ({qp['sends_unfinished']} unfinished)"
    counts = [f", {qp[key]} {key.replace('_', ' ')}" for key in ("retransmissions", "rnr_naks") if qp[key]]
    click.echo(f"      {sends}, receives {qp['receives_queued']} of {qp['max_recv_wr']}{''.join(counts)}")
    for key in ("error", "last_drop"):
        if qp[key]:
            click.echo(f"      {key.replace('_', ' ')}: {qp[key]}")
