"""The fault sweep: run something once as it is, then once for each of its fallible calls with that call failed."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, Protocol

from ..check import Finding
from ..faults.census import FaultPoint


class Unsearchable(ValueError):
    """The command or function cannot be swept or explored as it is."""


class Outcome(NamedTuple):
    """How one trial went."""

    findings: list[Finding]
    failed_at: str | None  # where the fault fired, or None if it did not
    repeat: str  # how the user can run this trial again
    ending: str = ""  # for the line of progress, if there are no findings


class Trials(Protocol):
    """A way to run what is being swept."""

    def census(self) -> tuple[Outcome, list[FaultPoint]]:
        """Run it with no fault, and list the calls to fail."""

    def run(self, fault: str) -> Outcome: ...


class Sweep:
    """Its methods yield a report for each trial that shows a mistake which no earlier one has."""

    def __init__(self, trials: Trials, progress: Callable[[str], object] = lambda line: None) -> None:
        self._trials, self._progress = trials, progress
        self.findings: dict[str, Finding] = {}  # by identity
        self.points: list[FaultPoint] = []
        self.missed: list[str] = []  # calls of the first trial that did not come again

    def fail_all(self, errno: int | str, persistent: bool, jobs: int = 1) -> Iterator[str]:
        first, self.points = self._trials.census()
        yield from self._report(first, None, "no call")
        if not self.points and all(finding.kind == "leak" for finding in first.findings):
            raise Unsearchable("there is nothing to sweep: no fallible call was made to a device of the sweep's fabric")
        calls = {f"fail {point.call} {errno} {point.scope(persistent)}": str(point) for point in self.points}
        yield from self.fail(calls, jobs)

    def fail(self, calls: Mapping[str, str], jobs: int = 1) -> Iterator[str]:
        """`calls` has the faults to try, each with a name for the call that it fails."""
        for number, (fault, outcome) in enumerate(self._confirmed(list(calls), jobs), 1):
            call, kinds = calls[fault], ", ".join(dict.fromkeys(finding.kind for finding in outcome.findings))
            self._progress(f"[{number}/{len(calls)}] {call}: {kinds or outcome.ending}")
            if outcome.failed_at is None:
                self.missed.append(call)
            yield from self._report(
                outcome, fault, f"{call}, at {outcome.failed_at}" if outcome.failed_at else "no call"
            )

    def _confirmed(self, faults: list[str], jobs: int) -> Iterator[tuple[str, Outcome]]:
        """Trials that share the machine may collide, say over a TCP port. So what looks wrong is run again alone."""

        def is_doubtful(outcome: Outcome) -> bool:
            return outcome.failed_at is None or (jobs > 1 and bool(self._new(outcome)))

        doubtful = []
        for fault, outcome in zip(faults, self._run_all(faults, jobs), strict=True):
            if is_doubtful(outcome):
                doubtful.append((fault, outcome))
            else:
                yield fault, outcome
        for fault, outcome in doubtful:  # What it showed may have been confirmed by another meanwhile.
            yield fault, self._trials.run(fault) if is_doubtful(outcome) else outcome

    def _run_all(self, faults: list[str], jobs: int) -> Iterator[Outcome]:
        if jobs == 1:  # A function must run in its caller's thread.
            yield from map(self._trials.run, faults)
            return
        from concurrent.futures import ThreadPoolExecutor

        pool = ThreadPoolExecutor(jobs)
        try:
            yield from pool.map(self._trials.run, faults)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _new(self, outcome: Outcome) -> list[Finding]:
        return [finding for finding in outcome.findings if finding.identity not in self.findings]

    def _report(self, outcome: Outcome, fault: str | None, failed: str) -> Iterator[str]:
        if new := self._new(outcome):
            self.findings |= {finding.identity: finding._replace(fault=fault) for finding in new}
            repeat = f"\n  Repeat: {outcome.repeat}" if outcome.repeat else ""
            yield "\n".join([*map(str, new), f"  Failed: {failed}{repeat}"])
