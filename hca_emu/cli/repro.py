"""hca-emu repro"""

import textwrap
from typing import Any

import click

from ..errors import InputError
from ..incidents import INCIDENTS, Incident, Outcome
from .recording import recording, recording_options


def _assignments(settings: dict[str, object]) -> str:
    return " ".join(f"{name}={str(value).lower()}" for name, value in settings.items())


def _describe(incident: Incident) -> None:
    click.echo(f"{incident.name}\n  {incident.summary}.")
    for name, knob in incident.knobs.items():
        click.echo(f"    --set {_assignments({name: knob.default}):<24} {knob.help}")
    click.echo(f"    {'--fixed':<30} upstream's fixes: {_assignments(dict(incident.fixes))}")


def _item(marker: str, text: str) -> None:
    click.echo(textwrap.fill(text, 100, initial_indent=marker, subsequent_indent=" " * len(marker)))


def _report(incident: Incident, outcome: Outcome, fixed: bool) -> None:
    for title, text in outcome.logs.items():
        click.secho(title, bold=True)
        click.echo(f"{text}\n")
    click.secho("Cause" if outcome.failed else "No failure", bold=True)
    for number, step in enumerate(outcome.story, 1):
        _item(f"{number}. ", step)
    if outcome.failed:
        for title, points in (("Established by the report", incident.established), ("Inferred", incident.inferred)):
            click.secho(f"\n{title}", bold=True)
            for point in points:
                _item("- ", point)
    if outcome.failed and not fixed:
        click.echo(f"\nTry `hca-emu repro {incident.name} --fixed`, or --set one of: {', '.join(incident.knobs)}.")


@click.command()
@click.argument("name", required=False, type=click.Choice(list(INCIDENTS)), metavar="[NAME]")
@click.option("--fixed", is_flag=True, help="Apply the fixes that upstream made.")
@click.option("--set", "assignments", multiple=True, metavar="KEY=VALUE", help="Set one of the incident's knobs.")
@recording_options
def repro(name: str | None, fixed: bool, assignments: tuple[str, ...], **outputs: Any) -> None:
    """Reproduce a reported incident. With no NAME, list them and their knobs."""
    if name is None:
        if fixed or assignments or any(outputs.values()):
            raise click.UsageError(f"name an incident: {', '.join(INCIDENTS)}")
        for incident in INCIDENTS.values():
            _describe(incident)
        return
    incident = INCIDENTS[name]
    try:
        settings = incident.parse(assignments)
        with recording(title=" ".join([f"{name} --fixed" if fixed else name, *assignments]), **outputs) as recorded:
            outcome = incident.run(fixed=fixed, **settings)
            recorded.story += outcome.story
            recorded.commit()
    except InputError as error:
        raise click.BadParameter(str(error), param_hint="--set") from None
    _report(incident, outcome, fixed)
