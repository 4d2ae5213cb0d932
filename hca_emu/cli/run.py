"""hca-emu run"""

import re
from typing import Any

import click

from ..device import load_profile, parse_settings
from ..fabric.topology import Topology
from ..runner.command import exit_like
from ..runner.supervisor import RunOptions, supervise
from .config import Configurable, NumberRange
from .recording import recording, recording_options

MAX_HOSTS = 48_000  # With their switches, they take nearly all of a subnet's LIDs.


def _topology(name: str, hosts: int | None) -> Topology:
    if shape := {"star": Topology.star, "fat-tree": Topology.fat_tree}.get(name):
        return shape(hosts or 2)
    if hosts is not None:
        raise click.UsageError(f"--topology {name} says what the hosts are, so leave out --hosts")
    return Topology.back_to_back() if name == "back-to-back" else Topology.read(name)


def _failure(text: str) -> str:
    """--fail's VERB:N:ERRNO as a fault."""
    match = re.fullmatch(r"([\w.]+)(?::0*([1-9]\d*)(\+?))?(?::(-?[a-z]\w*|(?<=[\d+]:)-?\d+))?", text.strip(), re.I)
    if not match:
        why = "write VERB:N:ERRNO with N from 1, as in reg_mr:3:ENOMEM; 3+ is the third call and all after it"
        raise click.BadParameter(f"{text!r}: {why}", param_hint="--fail")
    verb, nth, onwards, error = match.groups()
    which = f"after={int(nth) - 1}" if onwards else f"nth={nth or 1}"
    return f"fail {verb} {error or 'ENOMEM'} {which}"


@click.command(cls=Configurable, context_settings={"allow_interspersed_args": False})
@click.option("--hosts", type=click.IntRange(1, MAX_HOSTS), metavar="N", help="The number of hosts (default: 2).")
@click.option(
    "--topology",
    metavar="FILE|SHAPE",
    help="A file from ibnetdiscover or for ibsim; or back-to-back, star or fat-tree, of --hosts hosts.",
)
@click.option("--profile", default="generic", metavar="NAME|FILE", help="The device to emulate (default: generic).")
@click.option("--set", "settings", multiple=True, metavar="KEY=VALUE", help="Change a setting of the profile.")
@click.option("--device-name", default="hca0", metavar="NAME", help="Each host's device name (default: hca0).")
@click.option(
    "--link",
    type=click.Choice(["ib", "roce"], case_sensitive=False),
    default="ib",
    help="The link layer (default: ib).",
)
@click.option("--mtu", type=int, metavar="BYTES", help="With --link roce, the Ethernet MTU (default: 1500).")
@click.option(
    "--sm",
    type=click.Choice(["builtin", "none"], case_sensitive=False),
    default="builtin",
    help="The subnet manager (default: builtin). With none, ports stay in INIT until `hca-emu ctl sm start`.",
)
@click.option("--sm-delay", type=NumberRange(0, 1e9), metavar="SECONDS", help="Start the SM this much later.")
@click.option("--memlock", metavar="SIZE", help="Each process's RLIMIT_MEMLOCK, such as 8M (default: unlimited).")
@click.option("--host-state", metavar="LOG", help="Give each host the memory that this kernel log's Mem-Info shows.")
@click.option(
    "--fault", "faults", multiple=True, metavar="FAULT", help="Inject a fault, such as 'drop mad=cm.REP nth=1'."
)
@click.option("--fail", "failures", multiple=True, metavar="VERB:N:ERRNO", help="Fail the Nth call of a verb.")
@click.option("--loss", type=NumberRange(0, 1), default=0, metavar="FRACTION", help="Drop this share of packets.")
@click.option("--check", is_flag=True, help="Fail on a crash, a sanitizer report or a leak in any process.")
@click.option(
    "--timeout",
    type=NumberRange(0, 1e9, min_open=True),
    metavar="SECONDS",
    help="End COMMAND after this long, with status 124.",
)
@click.option("--private-network", is_flag=True, help="Give the run its own loopback, and so its own TCP ports.")
@click.option("--config", multiple=True, expose_value=False, metavar="FILE.toml", help="Read options from a file.")
@click.option("--trial-file", hidden=True)
@click.option("--seed", type=click.IntRange(0, 2**64 - 1), default=0, metavar="N", help="Seed for random choices.")
@click.option("--strict", is_flag=True, help="Fail on findings: misuse that hardware often lets pass.")
@click.option("--silence", multiple=True, metavar="FINDING", help="Do not report the findings of this name.")
@recording_options
@click.option("-v", "--verbose", is_flag=True, help="Explain each refusal and failure as it happens.")
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run(command: tuple[str, ...], **given: Any) -> None:
    """Run COMMAND on an emulated fabric, and exit with its status.

    The hosts are node0, node1 and so on, or those of a topology file. A process is on the first
    unless HCA_EMU_HOST names another.
    """
    if not command[0]:
        raise click.UsageError("COMMAND is an empty word")
    hosts, topology, link, sm, sm_delay = (given[name] for name in ("hosts", "topology", "link", "sm", "sm_delay"))
    if link == "roce" and (sm == "none" or sm_delay is not None):
        option = "--sm none" if sm == "none" else "--sm-delay"
        raise click.UsageError(
            f"{option} is for a subnet manager, and RoCE has none: to hold a port back, use `hca-emu ctl link`"
        )
    if link == "ib" and given["mtu"] is not None:
        raise click.UsageError("--mtu is that of an Ethernet: add --link roce, or use --set max_mtu=BYTES")
    if sm == "none" and sm_delay is not None:
        raise click.UsageError("--sm-delay delays the built-in subnet manager, which --sm none leaves out")
    loss = [f"drop chance={given['loss']}"] if given["loss"] else []
    options = RunOptions(**{name: given[name] for name in RunOptions._fields})._replace(
        hosts=hosts or 2,
        topology=None if topology is None else _topology(topology, hosts),
        profile=load_profile(given["profile"], **parse_settings(given["settings"])),
        sm_delay=None if sm == "none" else sm_delay or 0,
        faults=[*given["faults"], *map(_failure, given["failures"]), *loss],
    )
    if given["private_network"]:
        from ..runner.netns import enter_private_network

        enter_private_network()
    outputs = {name: given[name] for name in ("trace", "pcap", "timeline")}
    with recording(**outputs, title=" ".join(command), seed=options.seed, virtual_time=False) as recorded:
        exit_code = supervise(command, options, on_start=recorded.commit)
    exit_like(exit_code)
