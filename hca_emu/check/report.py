"""A fabric's findings, and what becomes of them."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from .._engine import lib
from ..errors import InputError
from ..errors.causes import counted
from ..sim import Scheduler
from ..trace import Trace
from ..trace.callers import Site, place_of
from ..trace.callsites import CallSite

if TYPE_CHECKING:
    from ..verbs import Context

# Each with its fix.
NAMES = {
    "buffer-changed": "leave a buffer alone until its completion, or a later one, has been polled; or send it inline",
    "buffer-deregistered": "poll the completion first, or destroy the QP or move it to ERR",
    "send-before-rtr": "send only once the peer has said that its QP is in RTR",
    "lid-unassigned": "wait for the port to be ACTIVE, and read its LID then",
    "lid-stale": "after LID_CHANGE, read the LID again, tell the peers, and renew address handles and connections",
    "mtu-mismatch": "give both QPs the lower of the two ports' active_mtu",
    "psn-mismatch": "exchange PSNs, and make each rq_psn equal the other end's sq_psn",
    "read-depth-mismatch": "make each max_rd_atomic no more than the other end's max_dest_rd_atomic",
    "cq-too-small": "make a CQ as large as all the queues that complete on it",
    "asleep-on-cq": "after arming a CQ, poll it until it is empty, and only then wait",
    "events-unacknowledged": "acknowledge every event that you get, or destroying its object will block for ever",
    "region-unmapped": "register new memory anew, even at an old address; a cache must drop what is freed or unmapped",
    "no-device-opened": "check that the program was built with RDMA, chooses it, and links libibverbs dynamically",
}
_MOST_KEPT = 1000
_MOST_SHOWN = 20


class FindingWarning(UserWarning):
    """A finding on a fabric that is not strict."""


class Finding(NamedTuple):
    """The first time that a mistake was seen at a place, and how often in all."""

    name: str
    text: str
    place: CallSite | None
    host: str
    time: float
    times: int = 1

    def __str__(self) -> str:
        lines = [f"{self.name}: {self.text}" + f" (seen {self.times} times)" * (self.times > 1) + "."]
        if self.place is not None:
            lines.append(f"At: {self.place}" + (f": {self.place.source}" if self.place.source else ""))
        return "\n  ".join([*lines, f"Fix: {NAMES[self.name]}."])


class FindingsError(AssertionError):
    """A strict fabric had findings."""

    def __init__(self, findings: list[Finding]) -> None:
        super().__init__(findings)
        self.findings = findings

    def __str__(self) -> str:
        return "\n".join([f"{counted('finding', len(self.findings))}:", *paragraphs(self.findings)])


def paragraphs(findings: list[Finding]) -> list[str]:
    more = len(findings) - _MOST_SHOWN
    return [*map(str, findings[:_MOST_SHOWN]), *[f"list cut short: there are {more} more."] * (more > 0)]


def parse_names(names: str | Iterable[str]) -> set[str]:
    """Each may be several, apart by commas or spaces; or "all"."""
    words = " ".join([names] if isinstance(names, str) else names).replace(",", " ").replace("_", "-").lower().split()
    if unknown := [word for word in words if word not in NAMES and word != "all"]:
        raise InputError(f"there is no finding {unknown[0]!r} to silence; there are {', '.join(NAMES)}")
    return set(NAMES if "all" in words else words)


class Findings:
    """Iterating gives those so far. Leaving the fabric's `with` block warns of them, or if strict raises."""

    def __init__(self, scheduler: Scheduler, trace: Trace) -> None:
        self._trace, self.callers = trace, trace.callers
        self._scheduler = scheduler
        self._engine = scheduler.engine
        self.already_warned: set[object] | None = None  # shared by the fabrics of one search
        self._strict = False
        self._silenced: set[str] = set()
        self._found: dict[tuple[str, str, Site], tuple[Callable[[], str], Finding]] = {}
        self.provisional: dict[object, Callable[[], None]] = {}  # each adds one, unless it is withdrawn first
        self.on_finding: Callable[[Finding], object] | None = None  # called with each new one

    def __repr__(self) -> str:
        return f"<Findings: {', '.join(finding.name for finding in self) or 'none'}>"

    @property
    def strict(self) -> bool:
        """A strict fabric also looks harder: at every byte of every send."""
        return self._strict

    @strict.setter
    def strict(self, strict: bool) -> None:
        self._strict = bool(strict)
        lib.hca_audit_everything(self._engine.actor, self._strict)
        if strict:
            self.callers.note_every_post()

    def silence(self, *names: str) -> None:
        self._silenced |= parse_names(names)

    def settle(self) -> None:
        if not self._engine.closed:
            self._scheduler.take_notices()
        while self.provisional:
            self.provisional.pop(next(iter(self.provisional)))()

    def __iter__(self) -> Iterator[Finding]:
        self.settle()
        merged: dict[object, Finding] = {}
        for (name, host, site), (words, seen) in self._found.items():
            key = name, host, (place := place_of(site))
            if key in merged:
                merged[key] = merged[key]._replace(times=merged[key].times + seen.times)
            elif name not in self._silenced:
                merged[key] = seen._replace(text=words(), place=place)
        return iter(merged.values())

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def clear(self) -> None:
        self.settle()
        self._found.clear()

    def add(self, name: str, context: "Context | None", site: Site, text: str, *others: Site) -> None:
        """Each `{}` in the text is one of the other places, and reads as nothing if that is unknown."""
        if name in self._silenced or (context is not None and not context.is_users):
            return
        host = "" if context is None else str(context.device)
        key = name, host, site if len(self._found) < _MOST_KEPT or (name, host, site) in self._found else None
        if key in self._found:
            words, seen = self._found[key]
            self._found[key] = words, seen._replace(times=seen.times + 1)
            return

        def fill() -> str:
            filled = text
            for place in map(place_of, others):
                filled = filled.replace("{}", f" ({place})" if place else "", 1)
            return filled

        finding = Finding(name, "", None, host, (self._scheduler.now_ns - self._scheduler.started_ns) / 1e9)
        self._found[key] = fill, finding
        if self._trace.recorder:
            self._trace.recorder.finding(host, name, text.replace("{}", ""), site)
        if self.on_finding is not None:
            self.on_finding(finding._replace(text=fill(), place=place_of(site)))

    def check(self) -> None:
        """Raise FindingsError if there are any."""
        __tracebackhide__ = True
        if found := list(self):
            raise FindingsError(found)

    def conclude(self) -> None:
        __tracebackhide__ = True
        if self._strict:
            self.check()
        for finding in self:
            place = finding.place or CallSite("hca_emu", 0, "")
            if self.already_warned is not None:
                if (finding.name, place) in self.already_warned:
                    continue
                self.already_warned.add((finding.name, place))
            try:
                warnings.warn_explicit(str(finding), FindingWarning, place.file, place.line)
            except FindingWarning as warning:  # only `strict` makes an error of it
                warnings.showwarning(warning, FindingWarning, place.file, place.line)
