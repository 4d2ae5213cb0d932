"""What is still open on a fabric, and where it was created."""

import gc
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import NamedTuple

from .._engine import lib
from ..device import Device
from ..errors.causes import counted
from ..fabric import Fabric
from ..host import Process
from ..trace.callsites import caller, is_users
from ..verbs import Context, Resource

_MAX_LINES = 12
_EXCUSED = object()


class LeakError(AssertionError):
    """Something was left open, or left running."""


class Leak(NamedTuple):
    thing: Context | Resource
    origin: object  # where it was created, if that is known

    def __str__(self) -> str:
        name = "a context" if isinstance(self.thing, Context) else str(self.thing)
        return f"{name} at {self.thing.device}" + (f", created at {self.origin}" if self.origin else "")


def note_origins(fabric: Fabric, *, of_contexts_only: bool = False) -> None:
    """From now on, have each new object remember the line that made it. Data verbs pay nothing for this."""
    fabric.registry.locate = (
        (lambda thing: isinstance(thing, Context) and _locate(thing)) if of_contexts_only else _locate
    )


def _locate(thing: Context | Resource) -> object:
    """None for a context that the library's own kernel code opened, such as the MAD layer's."""
    if isinstance(thing, Context) and thing.process.in_kernel:
        frame: FrameType | None = sys._getframe()
        while frame is not None and frame.f_code.co_qualname != "Host.open":
            frame = frame.f_back
        if frame is None or frame.f_back is None or not is_users(frame.f_back.f_code.co_filename):
            return None
    return caller()


def excuse(*things: Context | Resource) -> None:
    """These are meant to stay open."""
    for thing in things:
        thing.origin = _EXCUSED


def _contexts(fabric: Fabric) -> Iterator[Context]:
    for node in fabric.nodes.values():
        if isinstance(node, Device):
            opened = (context for context in node.contexts if not context.from_boot)
            yield from (context for context in opened if context.origin or not context.process.in_kernel)


def _collect_guests(fabric: Fabric) -> None:
    """pyverbs closes an object when it is freed, so garbage is no leak. The youngest generation is quick to search."""
    for generation in (0, 2):
        if (
            any(context.process.space == lib.HCA_GUEST_SPACE for context in _contexts(fabric))
            and not fabric.engine.shared
        ):
            gc.collect(generation)


def leaks(fabric: Fabric, *, process: Process | None = None) -> list[Leak]:
    """Open contexts, each followed by its objects, oldest first. The kernel's own do not count."""
    _collect_guests(fabric)
    contexts = _contexts(fabric) if process is None else process.contexts
    things: list[Context | Resource] = []
    for context in contexts:
        things += [context, *context.resources]
    return [Leak(thing, thing.origin) for thing in things if thing.origin is not _EXCUSED]


def describe(found: Iterable[Leak]) -> list[str]:
    """A line for each kind of object from each place, so that a leak in a loop is told once."""
    first: dict[object, Leak] = {}
    counts: Counter[object] = Counter()
    for leak in found:
        key = type(leak.thing), leak.thing.device, leak.origin
        first.setdefault(key, leak)
        counts[key] += 1
    lines = [f"{leak}" + f" (and {counts[key] - 1} more like it)" * (counts[key] > 1) for key, leak in first.items()]
    return lines if len(lines) <= _MAX_LINES else [*lines[: _MAX_LINES - 1], "and more"]


def check_leaks(fabric: Fabric) -> None:
    __tracebackhide__ = True
    if found := leaks(fabric):
        fix = "Fix: close each one, or its context, as `with host.open() as ctx:` does."
        raise LeakError("\n  ".join([f"{counted('object', len(found))} left open:", *describe(found), fix]))
