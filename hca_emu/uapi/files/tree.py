"""A tree of files that is worked out afresh at each look, and how a path is followed through it."""

import errno
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

from ...errors import Refusal
from .device_file import CallingProcess, DeviceFile


class Directory(NamedTuple):
    entries: Callable[[], Mapping[str, "Node"]]
    is_real: bool = False  # the machine has it, and these entries are added
    is_steady: bool = True  # its entries change only when the engine's route generation does


class Symlink(NamedTuple):
    target: str


class Special(NamedTuple):
    major: int
    minor: int
    open: Callable[[CallingProcess, int], DeviceFile]  # given the flags of open()


Node: TypeAlias = Directory | Symlink | Special | str | int  # the last two are an attribute's value


def directory(entries: Mapping[str, Node], *, is_real: bool = False) -> Directory:
    return Directory(lambda: entries, is_real)


class NoSuchPath(Refusal):
    default_errno = errno.ENOENT


def resolve(root: Directory, path: str, *, follow: bool) -> tuple[str, Node | None]:
    """The path without links or dots, and what it names: None if that is the machine's own."""
    trail: list[tuple[str, Node]] = [("", root)]
    ahead = path.split("/")
    while ahead:
        name, here = ahead.pop(0), trail[-1][1]
        if not isinstance(here, Directory):
            raise NoSuchPath(f"find {path}", f"{trail[-1][0]} is no directory", errno=errno.ENOTDIR)
        if name == "..":
            trail = trail[:-1] or trail
        elif name not in ("", "."):
            node = here.entries().get(name)
            if node is None:
                return _leave(here, [*(step for step, _ in trail), name, *ahead]), None
            if isinstance(node, Symlink) and (ahead or follow):
                ahead[:0] = node.target.split("/")
            else:
                trail.append((name, node))
    end = trail[-1][1]
    return "/".join(step for step, _ in trail) or "/", None if isinstance(end, Directory) and end.is_real else end


def _leave(here: Directory, names: list[str]) -> str:
    of_real_device = names[1] in ("sys", "dev") and any(name.startswith("infiniband") for name in names)
    if of_real_device or not here.is_real:
        raise NoSuchPath(f"find {'/'.join(names)}", "there is no such file")
    return "/".join(names)
