"""hca-emu profile"""

from typing import BinaryIO

import click

from ..device import ProfileError, load_profile, parse_settings, profile_names
from ..errors.inputs import read_text


@click.group(invoke_without_command=True)
@click.pass_context
def profile(context: click.Context) -> None:
    """List device profiles, show one, or make one from your own card."""
    if context.invoked_subcommand is None:
        context.invoke(list_profiles)


@profile.command("list")
def list_profiles() -> None:
    """List the built-in profiles."""
    for name in profile_names():
        click.echo(f"{name:<12} {load_profile(name).description}")


@profile.command()
@click.argument("name")
@click.option("--set", "assignments", multiple=True, metavar="KEY=VALUE", help="Change a setting.")
def show(name: str, assignments: tuple[str, ...]) -> None:
    """Print every setting of a built-in profile or a profile file, as TOML."""
    from ..device.profile_text import to_toml

    click.echo(to_toml(load_profile(name, **parse_settings(assignments))._asdict()), nl=False)


@profile.command("from-devinfo")
@click.argument("listing", type=click.File("rb"), default="-")
@click.option("--device", metavar="NAME", help="Which device, if the listing has several.")
def from_devinfo(listing: BinaryIO, device: str | None) -> None:
    """Print a profile made from the output of `ibv_devinfo -v`, read from LISTING or standard input."""
    from ..device import devinfo

    click.echo(devinfo.from_devinfo(read_text(listing, devinfo.MAX_LISTING_BYTES, ProfileError), device), nl=False)
