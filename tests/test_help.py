"""The command reference is generated from the commands' help, so none may lack it."""

import click

from hca_emu.cli import main


def commands(command, name="hca-emu"):
    yield name, command
    if isinstance(command, click.Group):
        context = click.Context(command)
        for word in command.list_commands(context):
            yield from commands(command.get_command(context, word), f"{name} {word}")


def test_every_command_and_option_has_help():
    found = dict(commands(main))
    missing = [name for name, command in found.items() if not command.help]
    for name, command in found.items():
        options = (option for option in command.params if isinstance(option, click.Option))
        missing += [f"{name} {option.opts[0]}" for option in options if not (option.help or option.hidden)]
    assert "hca-emu ctl wait listener" in found
    assert missing == []
