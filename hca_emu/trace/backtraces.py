"""Turns the stacks that the shim captures in a program into files and lines."""

import functools
import os
import re
from dataclasses import dataclass

from .callsites import CallSite

_RUNTIME = re.compile(
    r"(libhca_|librdmacm\.|libucm\.|lib(je|tc)malloc|libc\.so|ld-linux|lib[almt]san\.|libubsan\.|libpython|python[\d.]*$)"
)
_INLINE_VERB = re.compile(r"_*ibv_\w+|rdma_(post|reg|dereg|get)_\w+")
_NOT_THE_USERS = ("/usr/include/", "??", "<frozen")


def innermost_module(stack: str) -> str:
    """The name of the program or library that made the call."""
    return os.path.basename(stack.partition("\n")[0].partition(" ")[2])


def user_frames(stack: str, most: int = 3) -> list[str]:
    """The innermost frames that are the user's. Without any source lines, addresses."""
    lines, addresses = [], []
    for number, _, path in (frame.partition(" ") for frame in stack.splitlines()):
        if not number.startswith("0x"):
            lines += [] if path.startswith(_NOT_THE_USERS) else [f"{_short(path)}:{number}"]
        elif not _RUNTIME.match(os.path.basename(path)):
            lines += _source_lines(path, number)
            addresses.append(f"{os.path.basename(path)}+{number}")
        if len(lines) >= most:
            break
    return lines[:most] or [f"{address} (no line numbers: build with -g)" for address in addresses[:1]]


@dataclass(frozen=True, slots=True)
class Backtrace:
    """A program's stack. Call it for the user's innermost line. `around` is the Python line that called into C."""

    text: str
    around: CallSite | None = None

    def __call__(self) -> CallSite | None:
        python = "\n".join(frame for frame in self.text.splitlines() if not frame.startswith("0x"))
        found = next(iter(user_frames(python, 1) or user_frames(self.text, 1)), "")
        if match := re.fullmatch(r"(.*?):(\d+)(?: in (.*))?", found):
            return CallSite(os.path.abspath(match[1]), int(match[2]), match[3] or "")
        return self.around or (CallSite(found, 0, "") if found else None)


def describe(stack: str) -> str:
    return ", from ".join(user_frames(stack)) or "an unknown call site"


def _short(path: str) -> str:
    return os.path.normpath(path).removeprefix(os.getcwd() + os.sep)


@functools.cache
def _source_lines(module: str, offset: str) -> list[str]:
    """Several, if functions were inlined there."""
    import subprocess

    try:
        argv = ["addr2line", "--functions", "--inlines", "--demangle", "--exe", module, offset]
        output = subprocess.run(argv, capture_output=True, text=True, errors="replace", check=False).stdout
    except FileNotFoundError:
        return [f"{os.path.basename(module)}+{offset} (no line numbers: install binutils)"]
    found = re.findall(r"^(.*)\n(.*):([1-9]\d*)", output, re.MULTILINE)
    # addr2line may give verbs.h's inline functions the name of the file that included it.
    own = (frame for frame in found if not frame[1].startswith(_NOT_THE_USERS) and not _INLINE_VERB.match(frame[0]))
    return [f"{_short(path)}:{line} in {name}" for name, path, line in own]
