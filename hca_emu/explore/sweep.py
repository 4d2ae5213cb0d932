"""The fault sweep: run something once as it is, then once for each of its fallible calls with that call failed."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from ..check import Finding
from ..faults.census import FaultPoint


class Unsearchable(ValueError):
    """The command or function cannot be swept or explored as it is."""


class TrialResult(NamedTuple):
    """How one trial went."""

    findings: list[Finding]
    failed_at: str | None  # where the fault fired, or None if it did not
    repeat: str  # how the user can run this trial again
    points: Sequence[FaultPoint]  # the calls to fail, if this trial had no fault
    ending: str = ""  # for the line of progress, if there are no findings


class Sweep:
    """Its methods yield a report for each trial that shows a mistake which no earlier one has.

    `run_trial` runs what is being swept once: with a fault or, given None, with a census of its calls.
    """

    def __init__(self, run_trial: Callable[[str | None], TrialResult], progress: Callable[[str], object]) -> None:
        self._run_trial, self._progress = run_trial, progress
        self.findings: dict[str, Finding] = {}  # by identity
        self.points: list[FaultPoint] = []
        self.missed: list[str] = []  # calls of the first trial that did not come again

    def fail_all(self, errno: int | str, persistent: bool, jobs: int = 1) -> Iterator[str]:
        first = self._run_trial(None)
        self.points += first.points
        yield from self._report(first, None, "")
        if not self.points and all(finding.kind == "leak" for finding in first.findings):
            raise Unsearchable("there is nothing to sweep: no fallible call was made to a device of the sweep's fabric")
        calls = {f"fail {point.call} {errno} {point.scope(persistent)}": str(point) for point in self.points}
        yield from self.fail(calls, jobs)

    def fail(self, calls: Mapping[str, str], jobs: int = 1) -> Iterator[str]:
        """`calls` has the faults to try, each with a name for the call that it fails."""
        for number, (fault, result) in enumerate(self._confirmed(list(calls), jobs), 1):
            call, kinds = calls[fault], ", ".join(dict.fromkeys(finding.kind for finding in result.findings))
            self._progress(f"[{number}/{len(calls)}] {call}: {kinds or result.ending}")
            if result.failed_at is None:
                self.missed.append(call)
            yield from self._report(result, fault, call)

    def _confirmed(self, faults: list[str], jobs: int) -> Iterator[tuple[str, TrialResult]]:
        """Trials that share the machine may collide, say over a TCP port. So what looks wrong is run again alone."""

        def is_doubtful(result: TrialResult) -> bool:
            return result.failed_at is None or (jobs > 1 and bool(self._new(result)))

        doubtful = []
        for fault, result in zip(faults, self._run_all(faults, jobs), strict=True):
            if is_doubtful(result):
                doubtful.append((fault, result))
            else:
                yield fault, result
        for fault, result in doubtful:  # What it showed may have been confirmed by another meanwhile.
            yield fault, self._run_trial(fault) if is_doubtful(result) else result

    def _run_all(self, faults: list[str], jobs: int) -> Iterator[TrialResult]:
        if jobs == 1:  # A function must run in its caller's thread.
            yield from map(self._run_trial, faults)
            return
        from concurrent.futures import ThreadPoolExecutor

        pool = ThreadPoolExecutor(jobs)
        try:
            yield from pool.map(self._run_trial, faults)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _new(self, result: TrialResult) -> list[Finding]:
        return [finding for finding in result.findings if finding.identity not in self.findings]

    def _report(self, result: TrialResult, fault: str | None, call: str) -> Iterator[str]:
        if new := self._new(result):
            self.findings |= {finding.identity: finding._replace(fault=fault) for finding in new}
            failed = f"{call}, at {result.failed_at}" if result.failed_at else "no call"
            repeat = f"\n  Repeat: {result.repeat}" if result.repeat else ""
            yield "\n".join([*map(str, new), f"  Failed: {failed}{repeat}"])
