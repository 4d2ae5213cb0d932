"""Who called a verb: a line of Python in this process, or a place in a program."""

from collections.abc import Callable
from typing import TypeAlias

from .._engine import AUDITED_SENDS, NUMBERED_CALLSITE
from ..sim import Scheduler
from .callsites import CallSite, caller

# Finding a program's line is slow, so that waits until somebody needs it.
Site: TypeAlias = CallSite | Callable[[], CallSite | None] | None

_LOWEST_POINTER = 1 << 20


def place_of(site: Site) -> CallSite | None:
    return site() if callable(site) else site


class Callers:
    def __init__(self, scheduler: Scheduler) -> None:
        self.requests: dict[object, Site] = {}  # by task: where the program's request that it answers was made
        self.read_stack: Callable[[bytes], Site] = lambda stack: None  # set where there are programs
        self.has_programs = False  # whose addresses are real, unlike those of the Python API
        self.on_noting_all: list[Callable[[], None]] = []
        self.python_is_users = not scheduler.engine.shared  # and not a supervisor's or a command's own
        self.posts_noted: int = AUDITED_SENDS  # how many of a new QP's sends tell their line; -1: all posts
        self.next = scheduler.engine.caller
        self._scheduler = scheduler
        self._numbers: dict[Site, int] = {None: 0}
        self._sites: dict[int, Site] = {0: None}

    def here(self) -> Site:
        return self.requests.get(self._scheduler.current) or self.python_line()

    def python_line(self) -> CallSite | None:
        return caller() if self.python_is_users else None

    def note(self) -> None:
        """Tell the engine who makes the next data verb."""
        place = self.python_line()
        if place not in self._numbers:
            self._numbers[place] = number = NUMBERED_CALLSITE + len(self._numbers)
            self._sites[number] = place
        self.next.callsite = self._numbers[place]

    def note_every_post(self) -> None:
        self.posts_noted = -1
        for listener in self.on_noting_all:
            listener()

    def may_be_address(self, wr_id: int) -> bool:
        """C code puts pointers there, which must not make two runs of one simulation read differently."""
        return wr_id >= _LOWEST_POINTER and self.has_programs and self._scheduler.engine.virtual_time

    def site(self, number: int) -> Site:
        """What a place in the engine stands for."""
        if number not in self._sites:
            self._sites[number] = self.read_stack(self._scheduler.engine.callsite_text(number))
        return self._sites[number]
