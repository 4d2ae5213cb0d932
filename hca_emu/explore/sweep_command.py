"""One trial of `hca-emu sweep`: the command under its own `hca-emu run`."""

from collections.abc import Collection
from typing import NamedTuple

from ..faults.census import FaultPoint
from ..runner.supervisor import TIMED_OUT
from ..trace.backtraces import describe
from .reruns import Rerun, Reruns, fails_by_itself
from .sweep import Outcome


class CommandTrials(NamedTuple):
    reruns: Reruns
    calls: Collection[str]
    per_site: int

    def census(self) -> tuple[Outcome, list[FaultPoint]]:
        """A command that crashes or hangs by itself gets that reported, and none of its calls failed."""
        first = self.reruns.first(self.calls, self.per_site)
        if first.exit_code and all(finding.kind == "leak" for finding in first.findings):
            raise fails_by_itself(first)
        return self._outcome(first, None), [] if first.exit_code else list(first.points)

    def run(self, fault: str) -> Outcome:
        rerun = self.reruns.run([fault])
        tally = rerun.tallies[fault]
        return self._outcome(rerun, describe(tally.stack) if tally.fired else None, "--fault", fault)

    def _outcome(self, rerun: Rerun, failed_at: str | None, *fault: str) -> Outcome:
        options = [*self.reruns.options, "--check"]
        if self.reruns.timeout and rerun.exit_code == TIMED_OUT:
            options += ["--timeout", f"{self.reruns.timeout:g}"]
        return Outcome(rerun.findings, failed_at, self.reruns.command_line(*options, *fault), f"exit {rerun.exit_code}")
