"""hca-emu explore"""

import contextlib
import itertools
import os
import shlex
import sys
from typing import Any

import click

from ..errors.causes import counted
from ..explore.real_time import Delay, Exploration, failure
from ..explore.reruns import Rerun, Reruns
from ..trace.output import Output
from .config import NumberRange, config_text
from .rerun import rerunning_command, run_options, show_progress, trials_of

_HEADLINE = "These delays make"


class _SavedRace(Output):
    noun = "saved race"
    opening = f"# {_HEADLINE} `".encode()


def _free_name() -> str:
    names = (f"hca-emu-race-{number}.toml" if number > 1 else "hca-emu-race.toml" for number in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))


def _race_config(path: str, trials: Reruns, delays: list[Delay], failed: Rerun) -> bytes:
    options = run_options()
    options["fault"] = [*options.get("fault", ()), *(delay.fault for delay in delays)]
    if any(finding.kind == "hang" for finding in failed.findings):
        options["timeout"] = trials.timeout
    elif not failed.exit_code:
        options["check"] = True
    notes = [f"{_HEADLINE} `{shlex.join(trials.command)}` fail:", *map(str, delays)]
    return config_text(path, options, notes).encode(errors="replace")


@rerunning_command
@click.option(
    "--runs", type=click.IntRange(min=1), default=100, metavar="N", help="Sets of delays to try (default: 100)."
)
@click.option(
    "--max-delay",
    type=NumberRange(0.001, 3600),
    default=0.05,
    metavar="SECONDS",
    help="The longest delay to try (default: 0.05).",
)
@click.option(
    "--replays",
    type=click.IntRange(min=1),
    default=10,
    metavar="N",
    help="Runs that test the saved file (default: 10).",
)
@click.option(
    "--save",
    type=click.Path(dir_okay=False),
    metavar="FILE.toml",
    help="Where to save a failing set (default: hca-emu-race.toml).",
)
def explore(runs: int, max_delay: float, replays: int, save: str | None, **given: Any) -> None:
    """Look for a race in COMMAND, by running it under seeded delays.

    They are put at verb calls, CM messages, completions and port events. A failing set is shrunk and saved as a
    --config file for `hca-emu run`, and the status is then 1. It is 2 if COMMAND fails by itself.
    """
    path = save or _free_name()
    with trials_of(given["command"], given["timeout"]) as trials, contextlib.closing(_SavedRace(path)) as file:
        exploration = Exploration(trials, show_progress)
        found = exploration.search(given["seed"], runs, max_delay)
        if found is not None:
            delays = exploration.stretch(exploration.shrink(found))
            assert exploration.failed is not None
            file.save(_race_config(path, trials, delays, failed := exploration.failed))
            count = exploration.reproductions(delays, path, replays)
    if found is None:
        click.echo(f"no failure in {counted('run', runs)}, with delays at {len(exploration.candidates)} places")
        return
    lines = [f"run {exploration.runs} failed: {failure(failed)}", *(f"  | {line}" for line in failed.last_lines)]
    lines += [f"It needs {len(delays)} of that run's {counted('delay', len(found))}{':' if delays else '.'}"]
    lines += [f"  {delay}" for delay in delays]
    lines += [f"{path} reproduced it in {count} of {counted('run', replays)}:"]
    click.echo("\n".join([*lines, f"  {trials.command_line('--config', path)}"]))
    sys.exit(1)
