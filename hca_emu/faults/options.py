"""The keywords that say where and when a fault acts."""

import difflib
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias, TypedDict

from ..core.host import KernelHost
from ..errors import Refusal, check_range
from ..errors.causes import listed
from ..sim import Between, Delay, check_delay, to_ns

if TYPE_CHECKING:
    from ..verbs import BaseQP

HostName: TypeAlias = KernelHost | str
MOST = 2**63


class Start(TypedDict, total=False):
    """When a fault begins: at once, or by one of these. Counts are from 1, and within `host` and `program`."""

    at: Delay  # seconds on the fabric's clock
    at_call: str | tuple[str, int]  # just before the first, or the Nth, call of a verb
    at_byte: int  # just before the packet that carries the Nth byte of data
    at_packet: int
    at_mad: str  # just before a MAD such as "cm.REP" is sent
    program: str  # the name of a process
    optional: bool  # it need not fire
    maybe: bool  # it happens only where the explorer chooses; by default once


class Selection(Start, total=False):
    """Which of the calls or packets that match are hit. By default, all."""

    host: HostName
    nth: int
    after: int
    times: int
    chance: float
    when: Callable[[Any], object]
    until: float


class CallMatch(Selection, total=False):
    instance: int  # the Nth process of its name to use its host


class Match(Selection, total=False):
    src: HostName
    dst: HostName
    qp: "BaseQP | int"
    kind: str  # such as "send", "write", "read", "ack" or "data"; several with commas
    transport: str
    mad: str | bool | type  # a class, a class and attribute as in "sa.PathRecord", a record's type, or True for any
    method: str | int


STARTS = ("at", "at_call", "at_byte", "at_packet", "at_mad")
_LOWEST = {"nth": 1, "after": 0, "times": 1, "instance": 1, "at_byte": 1, "at_packet": 1}


def choose(what: str, noun: str, name: object, names: Collection[str]) -> str:
    """The one of `names` that `name` is, whatever its case."""
    known = {known.lower(): known for known in names}
    wanted = str(name).strip().lower().replace("-", "_")
    if wanted in known:
        return known[wanted]
    close = difflib.get_close_matches(wanted, known, 1)
    fix = f"perhaps {known[close[0]]} was meant" if close else f"there are {listed(list(names))}"
    raise Refusal(what, f"there is no {noun} {name!r}", fix)


def check_options(what: str, options: Mapping[str, Any], allowed: type) -> None:
    for name, value in options.items():
        if name not in allowed.__annotations__:
            raise TypeError(f"cannot {what}: it takes no {name!r}, only {listed(list(allowed.__annotations__))}")
        if name in _LOWEST:
            check_range(what, name, value, _LOWEST[name], MOST)
        elif name == "at":
            check_delay(value)
        elif name == "until":
            to_ns(value)
    for exclusive in (
        STARTS,
        ("nth", "after"),
        ("maybe", "nth"),
        ("maybe", "after"),
        ("maybe", "chance"),
        ("nth", "times"),
        () if isinstance(options.get("qp", 0), int) else ("host", "qp"),  # a QP object implies its host
    ):
        if len(given := [name for name in exclusive if name in options]) > 1:
            raise Refusal(what, f"{listed(given)} contradict each other", "give only one")
    if not 0 < options.get("chance", 1) <= 1:
        raise Refusal(what, f"chance is {options['chance']}", "give a fraction above 0 and up to 1")
    start = options.get("at", 0)
    if options.get("until", MOST) <= (start.high if isinstance(start, Between) else start):
        raise Refusal(what, f"it would end at {options['until']} s, before it begins", "make until later")
    if not callable(options.get("when", callable)):
        raise TypeError(f"cannot {what}: when must be a function")


def skip_and_times(options: Mapping[str, Any]) -> tuple[int, int]:
    """How many matches pass first, and how many are then hit."""
    if "nth" in options:
        return options["nth"] - 1, 1
    return options.get("after", 0), options.get("times", 1 if options.get("maybe") else MOST)
