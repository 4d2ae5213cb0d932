"""Who called a verb: a line of Python in this process, or a return address in a program."""

from collections.abc import Callable
from typing import TypeAlias

from .._engine import Engine, ffi, lib
from ..errors.places import Place, caller

# Finding a program's line is slow, so that waits until somebody needs it.
Site: TypeAlias = Place | Callable[[], Place | None] | None

_NUMBERED: int = lib.HCA_NUMBERED_PLACE


def place_of(site: Site) -> Place | None:
    return site() if callable(site) else site


class Callers:
    def __init__(self, engine: Engine) -> None:
        self.request: Site = None  # while a program's request is being answered, where it was made
        self.programs: dict[int, Callable[[int], Site]] = {}  # by space: what a return address stands for
        self.next = ffi.cast("struct hca_caller *", engine.actor)  # of the next data verb that Python calls
        self.python_is_users = not engine.live  # and not a supervisor's or a command's own
        self.posts_noted = 0  # how many of a new QP's posts tell their line; -1 for all
        self._objects = engine.objects
        self._numbers: dict[Site, int] = {None: 0}
        self._sites: list[Site] = [None]

    def here(self) -> Site:
        return self.request or (caller() if self.python_is_users else None)

    def number(self, site: Site) -> int:
        """What stands for it in the engine."""
        if site not in self._numbers:
            self._numbers[site] = _NUMBERED + len(self._sites)
            self._sites.append(site)
        return self._numbers[site]

    def note(self) -> None:
        """Tell the engine who makes the next data verb."""
        self.next.place = self.number(caller()) if self.python_is_users else 0

    def note_every_post(self) -> None:
        self.posts_noted = -1
        for thing in self._objects.values():
            if hasattr(thing, "posts_to_note"):
                thing.posts_to_note = -1

    def site(self, space: int, number: int) -> Site:
        if _NUMBERED <= number < _NUMBERED + len(self._sites):
            return self._sites[number - _NUMBERED]
        return self.programs[space](number) if number and space in self.programs else None
