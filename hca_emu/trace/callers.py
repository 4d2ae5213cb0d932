"""Who called a verb: a line of Python in this process, or a call site in a program."""

from collections.abc import Callable
from typing import TypeAlias

from .._engine import AUDITED_SENDS, NUMBERED_CALLSITE
from ..sim import Scheduler
from .callsites import CallSite, caller

# Finding a program's line is slow, so that waits until somebody needs it.
Site: TypeAlias = CallSite | Callable[[], CallSite | None] | None

_LOWEST_POINTER = 1 << 20


def callsite_of(site: Site) -> CallSite | None:
    return site() if callable(site) else site


class Callers:
    def __init__(self, scheduler: Scheduler) -> None:
        self.requests: dict[object, Site] = {}  # for each task that answers a program: where the program called from
        self.read_stack: Callable[[bytes], Site] = lambda stack: None  # set where there are programs
        self.has_programs = False  # C code has run here, whose addresses differ from run to run
        self.on_noting_all: list[Callable[[], None]] = []
        self.python_is_users = not scheduler.engine.shared  # False in a supervisor, whose Python is ours
        self.posts_noted: int = AUDITED_SENDS  # how many sends of a new QP record their call site; -1: every post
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
        site = self.python_line()
        if site not in self._numbers:
            self._numbers[site] = number = NUMBERED_CALLSITE + len(self._numbers)
            self._sites[number] = site
        self.next.callsite = self._numbers[site]

    def note_every_post(self) -> None:
        self.posts_noted = -1
        for listener in self.on_noting_all:
            listener()

    def may_be_address(self, wr_id: int) -> bool:
        """C code often uses a pointer as wr_id. It is left out of messages, so that two runs print the same."""
        return wr_id >= _LOWEST_POINTER and self.has_programs and self._scheduler.engine.virtual_time

    def site(self, number: int) -> Site:
        """The call site that the engine knows by this number."""
        if number not in self._sites:
            self._sites[number] = self.read_stack(self._scheduler.engine.callsite_text(number))
        return self._sites[number]
