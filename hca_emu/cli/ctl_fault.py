"""hca-emu ctl fault"""

import json

import click

from ..runner.client import Client


class _AddByDefault(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        is_fault = args and args[0] not in self.commands and not args[0].startswith("-")
        return super().parse_args(ctx, ["add", *args] if is_fault else args)


@click.group(cls=_AddByDefault)
def fault() -> None:
    """Add a fault, as in `ctl fault drop mad=cm.REP nth=1`, or manage those of the run."""


@fault.command(context_settings={"ignore_unknown_options": True})
@click.argument("words", nargs=-1, required=True)
def add(words: tuple[str, ...]) -> None:
    """Add a fault and print its number. The word `add` may be left out."""
    click.echo(Client().change("add_fault", text=" ".join(words)))


@fault.command("list")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def list_faults(as_json: bool) -> None:
    """Show each fault, and how often it has fired."""
    faults = Client().ask("faults")
    lines = [f"{one['id']}: {one['text']} ({one['state']}, fired {one['fired']} time(s))" for one in faults]
    click.echo(json.dumps(faults, indent=2) if as_json else "\n".join(lines) or "no faults")


@fault.command()
@click.argument("number", type=int)
def remove(number: int) -> None:
    """Remove fault NUMBER."""
    Client().change("remove_fault", number=number)


@fault.command()
@click.argument("number", type=int)
@click.argument("count", type=click.IntRange(min=1), required=False)
def release(number: int, count: int | None) -> None:
    """Release the oldest COUNT packets of the hold NUMBER. With no COUNT, release all and end the hold."""
    Client().change("remove_fault", number=number, count=count)


@fault.command()
@click.argument("number", type=int)
def discard(number: int) -> None:
    """Drop the packets that the hold NUMBER has now."""
    Client().change("remove_fault", number=number, discard=True)


@fault.command()
def clear() -> None:
    """Remove every fault."""
    Client().change("remove_fault", number=None)
