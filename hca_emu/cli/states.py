"""hca-emu states"""

import click

from ..states import SUBJECTS, state_diagram


@click.command()
@click.argument("subject", type=click.Choice(SUBJECTS, case_sensitive=False), default="rc")
@click.option(
    "--format",
    "form",
    type=click.Choice(["text", "svg", "dot", "mermaid"], case_sensitive=False),
    default="text",
    help="The output format (default: text).",
)
@click.option("--profile", default="generic", metavar="NAME", help="The device profile to draw (default: generic).")
def states(subject: str, form: str, profile: str) -> None:
    """Draw the state diagram of a QP type, or of a port."""
    click.echo(getattr(state_diagram(subject, profile), form)(), nl=False)
