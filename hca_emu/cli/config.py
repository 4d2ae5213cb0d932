"""--config FILE.toml: a command's options, kept in a file."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import click

from ..errors import InputError
from ..errors.inputs import read_toml
from ..trace.output import require_distinct

FORMAT = 1
_FILES = ("profile", "topology", "host-state")  # in a file, these are relative to it
_OUTPUTS = ("trace", "pcap", "timeline", "save")
_CONFIG_PATHS = "hca_emu.config_paths"
_SYNONYMS = {"faults": "fault"}


class NumberRange(click.FloatRange):
    """click's lets NaN through."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if math.isnan(number := super().convert(value, param, ctx)):
            self.fail(f"{value} is not a number.", param, ctx)
        return number


def _long_name(option: click.Parameter) -> str:
    return max(option.opts, key=len).removeprefix("--")


def _options(command: click.Command) -> dict[str, click.Option]:
    options = (option for option in command.params if isinstance(option, click.Option))
    return {_long_name(option): option for option in options if option.expose_value and not option.hidden}


def _words(option: click.Option, value: Any) -> list[str]:
    name = f"--{_long_name(option)}"
    if option.is_flag:
        return [name] if value else []
    return [word for each in (value if option.multiple else [value]) for word in (name, str(each))]


def _checked(option: click.Option, value: Any, directory: str) -> Any:
    import json

    if option.multiple and isinstance(value, dict):
        value = [f"{key}={json.dumps(each) if isinstance(each, bool) else each}" for key, each in value.items()]
    values = value if option.multiple and isinstance(value, list) else [value]
    if any(isinstance(each, list | dict) or isinstance(each, bool) != option.is_flag for each in values):
        kind = "true or false" if option.is_flag else "a list of texts" if option.multiple else "a number or a text"
        raise click.BadParameter(f"it must be {kind}")
    for each in values:
        option.type.convert(str(each), None, None)
    if _long_name(option) in _FILES and os.path.isfile(beside := os.path.join(directory, str(value))):
        return beside
    return values if option.multiple else value


def read_config(command: click.Command, path: str) -> Iterator[str]:
    """The file as the words of a command line."""
    from ..faults.options import choose

    options = _options(command)
    names = {name.replace("-", "_"): name for name in options} | _SYNONYMS
    keys: dict[click.Option, str] = {}
    for key, value in read_toml(path, FORMAT).items():
        option = options[names[choose(f"read {path}", "option", key, names)]]
        if keys.setdefault(option, key) != key and not option.multiple:
            raise InputError(f"{path}: {keys[option]} and {key} are the same option: keep one")
        if "\0" in "".join(map(str, value if isinstance(value, list) else [value])):
            raise InputError(f"{path}: {key} has a NUL character, which no option can hold")
        try:
            yield from _words(option, _checked(option, value, os.path.dirname(path)))
        except click.BadParameter as error:
            raise InputError(f"{path}: {key} is {value!r}: {error.message}") from None


def given_options(context: click.Context, command: click.Command) -> dict[str, Any]:
    """Those of `command`'s options that the user gave, by their long names."""
    return {
        name: context.params[option.name]
        for name, option in _options(command).items()
        if option.name and context.get_parameter_source(option.name) is click.core.ParameterSource.COMMANDLINE
    }


def as_words(command: click.Command, options: Mapping[str, Any]) -> list[str]:
    known = _options(command)
    return [word for name, value in options.items() for word in _words(known[name], value)]


def check_outputs() -> None:
    """Refuse a command that names one file for two outputs, or for an output and an input."""
    context = click.get_current_context()
    given = given_options(context, context.command)
    inputs = [given[name] for name in _FILES if name in given]
    inputs += [*context.meta.get(_CONFIG_PATHS, ()), *context.params.get("command", ()), "/dev/stdin"]
    try:
        require_distinct({f"--{name}": given.get(name) for name in _OUTPUTS}, inputs)
    except InputError as error:
        raise click.UsageError(str(error)) from None


def config_text(path: str, options: Mapping[str, Any], notes: Sequence[str]) -> str:
    """For a file that is to be saved at `path`."""
    import json

    lines = [f"# {line}" for note in notes for line in note.splitlines()] + [f"format = {FORMAT}"]
    for name, value in options.items():
        if name in _FILES and os.path.isfile(value):
            value = os.path.relpath(value, os.path.dirname(path) or os.curdir)
        layout = 4 if isinstance(value, list | tuple) else None
        lines.append(f"{name} = {json.dumps(value, indent=layout, ensure_ascii=False)}")
    return "\n".join(lines) + "\n"


class Configurable(click.Command):
    """The file's options count as if they were typed first: the command line overrides them, or adds to a list."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        paths = self.make_parser(ctx).parse_args(list(args))[0].get("config")
        ctx.meta[_CONFIG_PATHS] = paths = paths if isinstance(paths, list) else []
        words = [word for path in paths for word in read_config(self, path)]
        return super().parse_args(ctx, [*words, *args])
