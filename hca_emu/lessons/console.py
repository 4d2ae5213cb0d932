"""The prompt."""

import ast
import codeop
import readline
import rlcompleter
import traceback

import click

from .attempt import Attempt


def _read_statements() -> list[ast.stmt]:
    """As Python's own prompt does: a block ends at a blank line."""
    source = input(">>> ").lstrip()
    while codeop.compile_command(source, "your input") is None:
        source += "\n" + input("... ")
    return ast.parse(source).body


def run_prompt(attempt: Attempt) -> None:
    """Until the lesson is complete or the learner leaves."""
    readline.parse_and_bind("tab: complete")
    attempt.introduce()
    while attempt.step and not attempt.has_quit:
        readline.set_completer(rlcompleter.Completer(attempt.variables).complete)
        try:
            for statement in _read_statements():
                if attempt.perform(statement):
                    break
        except (SyntaxError, ValueError) as error:
            click.secho("".join(traceback.format_exception_only(error)).rstrip(), fg="red")
        except KeyboardInterrupt:
            click.echo()
        except EOFError:
            click.echo()
            return
