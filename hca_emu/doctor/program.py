"""Follows a command through wrappers and `#!` lines to the programs that it starts, without running any of them."""

import codecs
import os
import re
import shlex
import shutil
from collections.abc import Iterator, Sequence

from .binaries import ELF_MAGIC, check_binary
from .result import Result, Severity
from .scripts import SHELLS, escape_in, escapes_in_script, unwrap

_SCRIPT_BYTES = 1 << 20
_MOST_STEPS = 16


def check_command(words: Sequence[str]) -> Iterator[Result]:
    results = list(dict.fromkeys(_command(words, _MOST_STEPS)))
    yield from results
    if all(result.level is not Severity.PROBLEM for result in results):
        yield Result(Severity.OK, f"{words[0]} would start inside the run")


def _command(words: Sequence[str], steps: int) -> Iterator[Result]:
    own, wrapped = unwrap(words)
    if escape := escape_in(own):
        yield Result(Severity.PROBLEM, *escape)
    elif (path := shutil.which(words[0])) is None:
        yield _unusable(words[0])
    elif not steps:
        yield Result(Severity.PROBLEM, f"the interpreters of {path} lead in a circle", "name a real one after its #!")
    elif not os.access(path, os.R_OK):
        text = f"{path} cannot be read, so Linux closes its memory to other processes"
        yield Result(Severity.PROBLEM, text, "make it readable")
    else:
        yield from _file(path, words[1:], steps - 1)
        if wrapped:
            yield from _command(wrapped, steps)


def _unusable(name: str) -> Result:
    if os.path.isdir(name):
        return Result(Severity.PROBLEM, f"{name} is a directory", "name a program")
    if not os.path.exists(name):
        return Result(Severity.PROBLEM, f"{shlex.quote(name)} was not found", "give its path, or install it")
    if os.sep not in name:
        return Result(Severity.PROBLEM, f"{name} is not on PATH", f"write ./{name}")
    return Result(Severity.PROBLEM, f"{name} is not executable", "run `chmod +x` on it, or name its interpreter first")


def _start_of(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read(_SCRIPT_BYTES)


def _file(path: str, arguments: Sequence[str], steps: int) -> Iterator[Result]:
    first_line = _start_of(path).partition(b"\n")[0]
    if first_line.startswith(ELF_MAGIC):
        yield from check_binary(path)
        if os.path.basename(path) in SHELLS:
            yield from _shell(arguments)
    elif first_line.startswith(codecs.BOM_UTF8 + b"#!"):
        yield Result(Severity.PROBLEM, f"{path} has a byte order mark before its #!", "save it as UTF-8 without one")
    elif not first_line.startswith(b"#!") or not first_line[2:].strip():
        text = f"{path} is neither an ELF program nor a script with a #! line"
        yield Result(Severity.PROBLEM, text, "add such a line, or name its interpreter first")
    elif first_line.endswith(b"\r"):
        text = f"{path} has Windows line ends, which break its #! line"
        yield Result(Severity.PROBLEM, text, "save it with Unix line ends")
    else:
        interpreter = os.fsdecode(first_line[2:]).split()
        yield Result(Severity.OK, f"{path} is a script for {' '.join(interpreter)}")
        yield from _command([*interpreter, path, *arguments], steps)


def _shell(arguments: Sequence[str]) -> Iterator[Result]:
    """These are notes, since the line may have nothing to do with RDMA."""
    for before, word in zip(["", *arguments], arguments, strict=False):
        if re.fullmatch(r"-\w*s\w*", word):
            return  # the script is its input
        if word.startswith(("-", "+")) or re.fullmatch(r"[-+]\w*[oO]|--rcfile|--init-file", before):
            continue
        if re.fullmatch(r"-\w*c\w*", before):
            name, text = "the command", word
        elif os.path.isfile(word) and os.access(word, os.R_OK):
            name, text = word, os.fsdecode(_start_of(word))
        else:
            yield Result(Severity.PROBLEM, f"the script {word} cannot be read", "check its path")
            return
        for number, escape in escapes_in_script(text):
            yield Result(Severity.NOTE, f"in line {number} of {name}, {escape.why}", escape.fix)
        return
