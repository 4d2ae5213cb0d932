"""Commands that start a program without the run's environment. Shell text is only skimmed, never run."""

import contextlib
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..runner import SOCKET_VARIABLE

SHELLS = {"sh", "ash", "bash", "dash", "ksh", "zsh"}
_VARIABLES = ("LD_PRELOAD", SOCKET_VARIABLE)
_KEYWORDS = {"!", "{", "command", "do", "elif", "else", "exec", "export", "if", "then", "time", "until", "while"}
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_LONGEST_LINE = 4096  # a longer one is data
_PUNCTUATION = "();&|`"
# Programs that start another, with how many plain arguments come before it, and their options that take a value.
_WRAPPERS = {
    "env": (0, {"-u", "--unset", "-C", "--chdir"}),
    "nice": (0, {"-n", "--adjustment"}),
    "nohup": (0, set()),
    "setsid": (0, set()),
    "stdbuf": (0, {"-i", "-o", "-e"}),
    "taskset": (1, set()),
    "timeout": (1, {"-k", "--kill-after", "-s", "--signal"}),
}


class Escape(NamedTuple):
    why: str
    fix: str


def _loses(how: str) -> Escape:
    return Escape(how, "pass on " + " ".join(f'{name}="${name}"' for name in _VARIABLES))


_OTHER_USER = "leave it out, since the emulated device needs no privileges; or put it before `hca-emu run`"
_LAUNCHERS = {
    **{name: Escape(f"{name} drops LD_PRELOAD", _OTHER_USER) for name in ("sudo", "su", "doas", "pkexec")},
    "ssh": Escape("ssh starts its command outside the run", "start it here, and set HCA_EMU_HOST to pick its host"),
    "tox": Escape("tox clears the environment", "put `hca-emu run --` before each of its commands instead"),
    **{
        name: Escape(f"{name} starts its command outside the run", "put `hca-emu run` inside the container")
        for name in ("docker", "podman")
    },
}


def unwrap(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """A wrapper's own words, and the command that it starts. For any other program, the second is empty."""
    if os.path.basename(words[0]) not in _WRAPPERS:
        return list(words), []
    arguments, takes_value = _WRAPPERS[os.path.basename(words[0])]
    own, rest = [words[0]], list(words[1:])
    while rest and ((is_option := rest[0].startswith("-")) or arguments or _ASSIGNMENT.match(rest[0])):
        if rest[0] == "-S":
            rest[1:2] = " ".join(rest[1:2]).split()
        arguments -= bool(arguments) and not is_option
        count = 2 if rest[0] in takes_value else 1
        own, rest = own + rest[:count], rest[count:]
    return own, rest


def _replaces_preload(words: Sequence[str]) -> Escape | None:
    if any(word.startswith("LD_PRELOAD=") and not re.search(r"\$\{?LD_PRELOAD", word) for word in words):
        return Escape("LD_PRELOAD is replaced", 'add to it: LD_PRELOAD="yours.so:$LD_PRELOAD"')
    return None


def escape_in(words: Sequence[str]) -> Escape | None:
    """`words` are one program's own."""
    name = os.path.basename(words[0])
    if name not in ("env", "unset"):
        return _LAUNCHERS.get(name)
    kept = {word.partition("=")[0] for word in words}.issuperset(_VARIABLES)
    if not kept and any(re.fullmatch(r"-|-[v0]*i\w*|--ignore-environment", word) for word in words):
        return _loses("`env -i` clears the environment")
    for variable in _VARIABLES:
        if any(re.fullmatch(f"(-u|--unset=)?{variable}", word) for word in words):
            return Escape(f"{variable} is unset", "keep it")
    return _replaces_preload(words)


def _simple_commands(line: str) -> Iterator[list[str]]:
    lexer = shlex.shlex(line, posix=True, punctuation_chars=_PUNCTUATION)
    lexer.whitespace_split = True
    words: list[str] = []
    with contextlib.suppress(ValueError):  # a quotation that goes on in the next line
        for word in lexer:
            if word.strip(_PUNCTUATION):
                words.append(word)
            else:
                yield words
                words = []
    yield words


def _escapes_of(words: list[str]) -> Iterator[Escape | None]:
    while words and (words[0] in _KEYWORDS or _ASSIGNMENT.match(words[0])):
        yield _replaces_preload([words.pop(0)])
    while words:
        own, words = unwrap(words)
        yield escape_in(own)


def escapes_in_script(text: str) -> Iterator[tuple[int, Escape]]:
    """Each with its line number."""
    for number, line in enumerate(text.split("\n"), 1):
        for words in _simple_commands(line[:_LONGEST_LINE]):
            yield from ((number, escape) for escape in _escapes_of(words) if escape)
