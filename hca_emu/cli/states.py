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
    show_default=True,
)
@click.option("--profile", default="generic", metavar="NAME", help="Show this device's choices.")
def states(subject: str, form: str, profile: str) -> None:
    """Draw the state diagram of a QP type, or of a port."""
    click.echo(getattr(state_diagram(subject, profile), form)(), nl=False)
