"""What `sweep` and `explore` share: they take the options of `run`, and run its command many times."""

import contextlib
import copy
import signal
import sys
from collections.abc import Callable, Iterator
from typing import Any

import click

from ..errors import InputError
from ..explore.reruns import Reruns
from ..explore.sweep import Unsearchable
from .config import Configurable, as_words, check_outputs, given_options
from .run import run

_CLEAR_LINE = "\r\x1b[K"


class _CannotSearch(click.ClickException):
    exit_code = 2


@contextlib.contextmanager
def _keeping_status_1_for_findings() -> Iterator[None]:
    try:
        yield
    except (Unsearchable, OSError, InputError) as error:
        raise _CannotSearch(str(error).removeprefix("Error: ")) from None
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


class _Rerunning(Configurable):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _keeping_status_1_for_findings():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with _keeping_status_1_for_findings():
            return super().invoke(ctx)


def _for_trials(option: click.Parameter) -> click.Parameter:
    if isinstance(option, click.Option) and option.name == "timeout":
        option = copy.copy(option)
        option.help = "A run counts as hung after this long (default: ten times the first run, plus 5 s)."
    return option


def rerunning_command(function: Callable[..., None]) -> click.Command:
    command = click.command(cls=_Rerunning, context_settings=run.context_settings)(function)
    command.params += [_for_trials(option) for option in run.params if option.name not in ("check", "trial_file")]
    return command


def run_options() -> dict[str, Any]:
    options = given_options(click.get_current_context(), run)
    options.pop("timeout", None)
    return options


@contextlib.contextmanager
def trials_of(command: tuple[str, ...], timeout: float | None) -> Iterator[Reruns]:
    check_outputs()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with Reruns(as_words(run, run_options()), command, timeout) as trials:
            yield trials
    finally:
        clear_progress()


def show_progress(text: str) -> None:
    """A terminal has one line that changes, and a log has them all."""
    on_terminal = sys.stderr.isatty()
    click.echo(_CLEAR_LINE + text if on_terminal else text, err=True, nl=not on_terminal)


def clear_progress() -> None:
    if sys.stderr.isatty():
        show_progress("")
