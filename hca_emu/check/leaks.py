"""The leak checker: what was left open, with one finding for each line that created some of it.

What Python code holds is read off the fabric. A program's files close in no set order as it exits, so there is no
moment at which to look. What it holds is therefore written down as it makes its calls, in a Ledger.
"""

import gc
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from .._engine import INPROCESS_SPACE
from ..core.fabric import CoreFabric
from ..device import Device
from ..errors.causes import counted
from ..trace.backtraces import describe, innermost_module
from ..trace.callsites import CallSite, caller
from ..verbs import Call, Context, Resource, contexts_of
from .finding import Finding

_MAX_LINES = 12
_EXCUSED = object()
_KEPT_BY_LIBRDMACM = ("open_device", "alloc_pd")
_NOUNS = {
    "open_device": "a context",
    "rdma_create_id": "an rdma_cm id",
    "rdma_create_event_channel": "an rdma_cm event channel",
}


class LeakError(AssertionError):
    """Something was left open, or left running."""


class _Leaked(NamedTuple):
    thing: Any
    name: str
    origin: str  # a clause that says where it was created, or nothing
    place: CallSite | None = None


def _findings(leaked: Iterable[_Leaked], opening: str = "") -> list[Finding]:
    by_site: dict[str, list[_Leaked]] = {}
    for held in leaked:
        by_site.setdefault(f"leak {type(held.thing).__name__}{held.origin}", []).append(held)
    findings = []
    for identity, (first, *others) in by_site.items():
        text = opening + first.name + (f" and {len(others)} more" if others else "") + first.origin
        findings.append(Finding("leak", text, identity, first.place, times=1 + len(others)))
    return findings


# Python code


def note_origins(fabric: CoreFabric) -> None:
    """From now on, have each new object remember the line that created it. Data verbs pay nothing for this."""
    fabric.registry.locate = caller


def excuse(*things: Any) -> None:
    """Say that these contexts, verbs objects or rdma_cm ids are meant to stay open."""
    for thing in things:
        thing.origin = _EXCUSED


def _contexts(fabric: CoreFabric) -> Iterator[Context]:
    for node in fabric.nodes.values():
        if isinstance(node, Device):
            yield from (context for context in contexts_of(node) if not context.from_boot)


def _collect_garbage(fabric: CoreFabric) -> None:
    """pyverbs closes an object when it is freed, so garbage is no leak. The youngest generation is quick to search."""
    for generation in (0, 2):
        if any(context.process.space == INPROCESS_SPACE for context in _contexts(fabric)) and not fabric.engine.shared:
            gc.collect(generation)


def leaks(fabric: CoreFabric, *, ulps: bool = False) -> list[Finding]:
    """List the contexts, verbs objects and rdma_cm ids that are open and not excused.

    Args:
        fabric: The fabric to look at. Findings name lines only for what was created after `note_origins`.
        ulps: Also count what hca-emu's own ULPs, such as IPoIB, hold in a host's kernel.

    Returns:
        One finding for each type of object and line that created it.
    """
    _collect_garbage(fabric)
    names: dict[Any, str] = {}
    for context in _contexts(fabric):
        if ulps or context.is_users:
            names[context] = f"a context at {context.device}"
            names |= {thing: f"{thing} at {thing.device}" for thing in context.resources}
    for host in fabric.hosts.values():
        names |= {cm_id: str(cm_id) for cm_id in host.rdma_cm_ids if ulps or cm_id.is_users}
    return _findings(
        _Leaked(thing, name, f", created at {thing.origin}" if thing.origin else "", thing.origin)
        for thing, name in names.items()
        if thing.origin is not _EXCUSED
    )


def check_leaks(fabric: CoreFabric) -> None:
    """Fail if `leaks` finds any.

    Raises:
        LeakError: It lists what is open, and where that was created.
    """
    __tracebackhide__ = True
    if found := leaks(fabric):
        lines = [finding.text for finding in found]
        if len(lines) > _MAX_LINES:
            lines[_MAX_LINES - 1 :] = ["and more"]
        headline = f"{counted('object', sum(finding.times for finding in found))} left open:"
        fix = "Fix: close each one, or its context, as `with host.open() as ctx:` does."
        raise LeakError("\n  ".join([headline, *lines, fix]))


# Programs


class Ledger:
    """What one process has created and not destroyed.

    Attributes:
        who: The process and its host, for messages.
        last_call: The name and the stack of its latest call.
        has_cleaned_up: It has destroyed the oldest thing that it held, and created nothing since.
    """

    def __init__(self, who: str) -> None:
        self.who = who
        self.last_call = "", ""
        self.has_cleaned_up = False
        self._held: dict[object, tuple[str, str, str]] = {}  # each with its name, verb and stack
        self._abandoned: dict[object, tuple[str, str, str]] = {}  # still there when it closed their context

    def note_call(self, call: Call, stack: str, *, closes: bool) -> None:
        """Watch a call that is about to run. `closes` says whether it destroys its target."""
        self.last_call = call.name, stack
        call.on_end.append(self._note_close if closes else lambda call: self._note_creation(call, stack))

    def _note_creation(self, call: Call, stack: str) -> None:
        """Enter what a call has created, if the program must destroy it."""
        made, name = call.result, _NOUNS.get(call.name)
        if call.error or (call.name in _KEPT_BY_LIBRDMACM and innermost_module(stack).startswith("librdmacm.")):
            return
        if call.name == "rdma_get_cm_event" and made.listen_id is not None:
            made, name = made.id, "the rdma_cm id of a request"
        if name or isinstance(made, Resource):
            self._held[made] = name or str(made), call.name, stack
            self.has_cleaned_up = False

    def _note_close(self, call: Call) -> None:
        """Strike out what a closing verb has destroyed."""
        gone = call.target
        self.has_cleaned_up |= gone is next(iter(self._held), None)
        if call.error is None:
            self._held.pop(gone, None)
            if isinstance(gone, Context):
                orphans = [thing for thing in self._held if isinstance(thing, Resource) and thing.context is gone]
                self._abandoned |= {thing: self._held.pop(thing) for thing in orphans}

    def leaks(self, *, at_exit: bool) -> list[Finding]:
        """List what was left in a context as that was closed and, if `at_exit`, what is still held."""
        leaked = self._abandoned | self._held if at_exit else self._abandoned
        held = (
            _Leaked(thing, name, f", made by {verb} at {describe(stack)}")
            for thing, (name, verb, stack) in leaked.items()
        )
        return _findings(held, f"{self.who} left ")
