"""hca-emu learn"""

import json
from typing import BinaryIO

import click

from ..errors import InputError
from ..lessons import Attempt, find_lesson, grade, lesson_names
from .config import NumberRange

_MAX_ANSWER_BYTES = 1 << 20


@click.command()
@click.argument("name", metavar="[LESSON]", required=False)
@click.option("--no-hints", is_flag=True, help="Turn off the commands hint and answer.")
@click.option("--check", "answers", type=click.File("rb"), metavar="FILE", help="Grade a file of answers, as JSON.")
@click.option(
    "--timeout",
    type=NumberRange(0, 86400, min_open=True),
    default=30,
    metavar="SECONDS",
    help="How long --check may take (default: 30).",
)
@click.pass_context
def learn(context: click.Context, name: str | None, no_hints: bool, answers: BinaryIO | None, timeout: float) -> None:
    """Take a lesson, given by name, number or file. With no LESSON, list them.

    The exit status is 0 if the lesson was completed, and 1 if not.
    """
    if name is None:
        if answers:
            raise click.UsageError("--check needs the LESSON that the file answers")
        for number, known in enumerate(lesson_names(), 1):
            click.echo(f"{number}  {known:<10} {find_lesson(known).title}")
        click.echo("\nBegin with: hca-emu learn 1")
        return
    try:
        lesson = find_lesson(name)
    except InputError as error:
        raise click.BadParameter(str(error), param_hint="LESSON") from None
    if answers:
        if len(text := answers.read(_MAX_ANSWER_BYTES + 1)) > _MAX_ANSWER_BYTES:
            raise click.BadParameter(f"{answers.name} is larger than 1 MiB", param_hint="--check")
        result = grade(lesson, text, timeout)
        click.echo(json.dumps(result.to_json(), indent=2))
        context.exit(not result.passed)

    from ..lessons.console import run_prompt

    with Attempt(lesson, hints=not no_hints) as attempt:
        run_prompt(attempt)
    context.exit(bool(attempt.step))
