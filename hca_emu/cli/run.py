"""hca-emu run"""

import re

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
@click.option("--hosts", type=click.IntRange(1, MAX_HOSTS), metavar="N", help="How many hosts there are (2).")
@click.option(
    "--topology",
    metavar="FILE|SHAPE",
    help="A file from ibnetdiscover or for ibsim; or back-to-back, star or fat-tree, of --hosts hosts.",
)
@click.option("--profile", default="generic", metavar="NAME|FILE", help="The device to emulate (generic).")
@click.option("--set", "settings", multiple=True, metavar="KEY=VALUE", help="Change a setting of the profile.")
@click.option("--device-name", default="hca0", metavar="NAME", help="What each host's device is called (hca0).")
@click.option(
    "--link", type=click.Choice(["ib", "roce"], case_sensitive=False), default="ib", help="The link layer (ib)."
)
@click.option("--mtu", type=int, metavar="BYTES", help="With --link roce, the MTU of the Ethernet (1500).")
@click.option(
    "--sm",
    type=click.Choice(["builtin", "none"], case_sensitive=False),
    default="builtin",
    help="With none, ports stay in INIT until `hca-emu ctl sm start`.",
)
@click.option("--sm-delay", type=NumberRange(0, 1e9), metavar="SECONDS", help="Start the subnet manager late.")
@click.option("--memlock", metavar="SIZE", help="Each process's RLIMIT_MEMLOCK, such as 64K or 8M (unlimited).")
@click.option("--host-state", metavar="LOG", help="Give each host the memory that this kernel log's Mem-Info shows.")
@click.option(
    "--fault", "faults", multiple=True, metavar="FAULT", help="Inject a fault, such as 'drop mad=cm.REP nth=1'."
)
@click.option("--fail", "failures", multiple=True, metavar="VERB:N:ERRNO", help="Fail the Nth call of a verb.")
@click.option("--loss", type=NumberRange(0, 1), default=0, metavar="FRACTION", help="Lose packets by chance.")
@click.option("--check", is_flag=True, help="Fail on a crash, a sanitizer report or a leak in any process.")
@click.option(
    "--timeout",
    type=NumberRange(0, 1e9, min_open=True),
    metavar="SECONDS",
    help="End COMMAND after this, with status 124.",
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
def run(
    hosts: int | None,
    topology: str | None,
    profile: str,
    settings: tuple[str, ...],
    device_name: str,
    link: str,
    mtu: int | None,
    sm: str,
    sm_delay: float | None,
    memlock: str | None,
    host_state: str | None,
    faults: tuple[str, ...],
    failures: tuple[str, ...],
    loss: float,
    check: bool,
    timeout: float | None,
    private_network: bool,
    trial_file: str | None,
    seed: int,
    strict: bool,
    silence: tuple[str, ...],
    trace: str | None,
    pcap: str | None,
    timeline: str | None,
    verbose: bool,
    command: tuple[str, ...],
) -> None:
    """Run COMMAND on an emulated fabric, and exit with its status.

    The hosts are node0, node1 and so on, or those of a topology file. A process is on the first
    unless HCA_EMU_HOST names another.
    """
    if not command[0]:
        raise click.UsageError("COMMAND is an empty word")
    if link == "roce" and (sm == "none" or sm_delay is not None):
        option = "--sm none" if sm == "none" else "--sm-delay"
        raise click.UsageError(
            f"{option} is for a subnet manager, and RoCE has none: to hold a port back, use `hca-emu ctl link`"
        )
    if link == "ib" and mtu is not None:
        raise click.UsageError("--mtu is that of an Ethernet: add --link roce, or use --set max_mtu=BYTES")
    if sm == "none" and sm_delay is not None:
        raise click.UsageError("--sm-delay delays the built-in subnet manager, which --sm none leaves out")
    options = RunOptions(
        hosts=hosts or 2,
        topology=None if topology is None else _topology(topology, hosts),
        profile=load_profile(profile, **parse_settings(settings)),
        device_name=device_name,
        link=link,
        mtu=mtu,
        sm_delay=None if sm == "none" else sm_delay or 0,
        memlock=memlock,
        host_state=host_state,
        seed=seed,
        verbose=verbose,
        faults=[*faults, *map(_failure, failures), *[f"drop chance={loss}"] * bool(loss)],
        check=check,
        strict=strict,
        silence=silence,
        timeout=timeout,
        trial_file=trial_file,
    )
    if private_network:
        from ..runner.netns import enter_private_network

        enter_private_network()
    with recording(trace, pcap, timeline, title=" ".join(command), seed=seed, virtual_time=False) as recorded:
        exit_code = supervise(command, options, on_start=recorded.commit)
    exit_like(exit_code)
