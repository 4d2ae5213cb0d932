"""A fabric's findings, and what becomes of them."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

from ..errors import InputError
from ..errors.causes import counted
from ..sim import Scheduler
from ..trace import Trace
from ..trace.callers import Site, callsite_of
from ..trace.callsites import CallSite
from .finding import NAMES, Finding

if TYPE_CHECKING:
    from ..verbs import Context

_MOST_KEPT = 1000
_MOST_SHOWN = 20


class FindingWarning(UserWarning):
    """A finding on a fabric that is not strict."""


class FindingsError(AssertionError):
    """A fabric had findings, and was strict or was checked.

    Attributes:
        findings: All of them, though the message shows only the first 20.
    """

    def __init__(self, findings: list[Finding]) -> None:
        super().__init__(findings)
        self.findings = findings

    def __str__(self) -> str:
        return "\n".join([f"{counted('finding', len(self.findings))}:", *paragraphs(self.findings)])


def paragraphs(findings: list[Finding]) -> list[str]:
    """Word the first 20 findings, and say how many more there are."""
    more = len(findings) - _MOST_SHOWN
    shown = [str(finding) for finding in findings[:_MOST_SHOWN]]
    return [*shown, f"list cut short: there are {more} more."] if more > 0 else shown


def parse_names(names: str | Iterable[str]) -> set[str]:
    """Read names of misuse as users type them.

    Args:
        names: Each string may hold several, separated by commas or spaces. "all" stands for every one.

    Raises:
        InputError: A name is unknown.
    """
    words = " ".join([names] if isinstance(names, str) else names).replace(",", " ").replace("_", "-").lower().split()
    if unknown := [word for word in words if word not in NAMES and word != "all"]:
        raise InputError(f"there is no finding {unknown[0]!r} to silence; there are {', '.join(NAMES)}")
    return set(NAMES if "all" in words else words)


class Findings:
    """`fabric.findings`: the misuse that a fabric has seen. Iterate over it to get each `Finding` so far.

    Leaving the fabric's `with` block warns of them or, if the fabric is strict, raises FindingsError.

    Attributes:
        on_finding: If set, it is called with each new finding.
    """

    def __init__(self, scheduler: Scheduler, trace: Trace) -> None:
        self._trace, self.callers = trace, trace.callers
        self._scheduler = scheduler
        self._engine = scheduler.engine
        self.already_warned: set[object] | None = None  # shared by the fabrics of one search
        self._strict = False
        self._silenced: set[str] = set()
        self._found: dict[tuple[str, str, Site], tuple[Callable[[], Finding], int]] = {}  # each with its count
        self.provisional: dict[object, Callable[[], None]] = {}  # each adds one, unless it is withdrawn first
        self.on_finding: Callable[[Finding], object] | None = None  # called with each new one

    def __repr__(self) -> str:
        return f"<Findings: {', '.join(finding.name for finding in self) or 'none'}>"

    @property
    def strict(self) -> bool:
        """Whether findings fail the `with` block. A strict fabric also checks every byte of every send."""
        return self._strict

    @strict.setter
    def strict(self, strict: bool) -> None:
        self._strict = bool(strict)
        self._engine.audit_everything(self._strict)
        if strict:
            self.callers.note_every_post()

    def silence(self, *names: str) -> None:
        """Leave findings out, those already seen included.

        Args:
            *names: Such as "cq-too-small", or "all".

        Raises:
            InputError: A name is unknown.
        """
        self._silenced |= parse_names(names)

    def flush(self) -> None:
        """Take in what the engine has yet to report, and make provisional findings final."""
        if not self._engine.closed:
            self._scheduler.take_reports()
        while self.provisional:
            self.provisional.pop(next(iter(self.provisional)))()

    def __iter__(self) -> Iterator[Finding]:
        self.flush()
        merged: dict[object, Finding] = {}
        for (name, host, _), (make, times) in self._found.items():
            if name not in self._silenced:
                finding = make()
                first = merged.get(key := (finding.identity, host), finding._replace(times=0))
                merged[key] = first._replace(times=first.times + times)
        return iter(merged.values())

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def clear(self) -> None:
        """Forget the findings so far."""
        self.flush()
        self._found.clear()

    def add(self, name: str, context: "Context | None", site: Site, text: str, *others: Site) -> None:
        """Record misuse, unless it is silenced or was done by one of hca-emu's own ULPs.

        Args:
            name: A key of NAMES.
            context: The context in which it happened, if any.
            site: The call site that the finding points at.
            text: What happened. Each `{}` stands for one of `others`, and reads as nothing if that is unknown.
            *others: More call sites that had a part in it.
        """
        if name in self._silenced or (context is not None and not context.is_users):
            return
        host = "" if context is None else str(context.device)
        key = name, host, site if len(self._found) < _MOST_KEPT or (name, host, site) in self._found else None
        if key in self._found:
            make, times = self._found[key]
            self._found[key] = make, times + 1
            return
        time = (self._scheduler.now_ns - self._scheduler.started_ns) / 1e9

        def finding() -> Finding:
            """Made only when it is read, since looking up a program's line is slow."""
            filled, callsite = text, callsite_of(key[2])
            for other in map(callsite_of, others):
                filled = filled.replace("{}", f" ({other})" if other else "", 1)
            return Finding(name, filled, f"{name} {callsite!r}", callsite, host, time)

        self._found[key] = finding, 1
        if self._trace.recorder:
            self._trace.recorder.finding(host, name, text.replace("{}", ""), site)
        if self.on_finding is not None:
            self.on_finding(finding())

    def check(self) -> None:
        """Fail if there are any findings, whether or not the fabric is strict.

        Raises:
            FindingsError: It lists them.
        """
        __tracebackhide__ = True
        if found := list(self):
            raise FindingsError(found)

    def conclude(self) -> None:
        """Warn of each finding, as the fabric's `with` block ends.

        Raises:
            FindingsError: The fabric is strict, and has findings.
        """
        __tracebackhide__ = True
        if self._strict:
            self.check()
        for finding in self:
            callsite = finding.place or CallSite("hca_emu", 0, "")
            if self.already_warned is not None:
                if finding.identity in self.already_warned:
                    continue
                self.already_warned.add(finding.identity)
            try:
                warnings.warn_explicit(str(finding), FindingWarning, callsite.file, callsite.line)
            except FindingWarning as warning:  # only `strict` makes an error of it
                warnings.showwarning(warning, FindingWarning, callsite.file, callsite.line)
