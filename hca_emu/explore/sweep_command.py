"""`hca-emu sweep`: fail each of a command's fallible calls in turn."""

from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor

from ..faults.census import FaultPoint
from ..runner.exit_monitor import Problem
from ..runner.supervisor import TIMED_OUT
from ..trace.backtraces import describe
from .reruns import Rerun, Reruns, Unsearchable, fails_by_itself


class Sweep:
    def __init__(self, trials: Reruns, errno: str, persistent: bool, progress: Callable[[str], object]) -> None:
        self._trials, self._errno, self._persistent, self._progress = trials, errno, persistent, progress
        self.found: set[tuple[str, str]] = set()  # each problem's kind and identity
        self.points: list[FaultPoint] = []
        self.missed: list[FaultPoint] = []  # calls of the first run that did not come again

    def reports(self, calls: Collection[str], per_site: int, jobs: int) -> Iterator[str]:
        """One for each run that shows a mistake which no earlier run has."""
        first = self._trials.first(calls, per_site)
        if first.exit_code and not any(problem.kind != "leak" for problem in first.problems):
            raise fails_by_itself(first)
        yield from self._report(first, None)
        if first.exit_code:
            return
        self.points = list(first.points)
        if not self.points:
            raise Unsearchable("there is nothing to sweep: the command made no fallible call to an emulated device")
        for number, (point, trial) in enumerate(self._run_all(jobs), 1):
            kinds = ", ".join(dict.fromkeys(problem.kind for problem in trial.problems))
            self._progress(f"[{number}/{len(self.points)}] {point}: {kinds or f'exit {trial.exit_code}'}")
            if not _fired(trial):
                self.missed.append(point)
            yield from self._report(trial, point)

    def _run_all(self, jobs: int) -> Iterator[tuple[FaultPoint, Rerun]]:
        """Runs that share the machine may collide, say over a TCP port. So what looks wrong is run again alone."""
        doubtful = []
        pool = ThreadPoolExecutor(jobs)
        try:
            for point, trial in zip(self.points, pool.map(self._fail, self.points), strict=True):
                if not _fired(trial) or (jobs > 1 and self._new_problems(trial)):
                    doubtful.append((point, trial))
                else:
                    yield point, trial
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        for point, trial in doubtful:
            yield point, trial if _fired(trial) and not self._new_problems(trial) else self._fail(point)

    def _fail(self, point: FaultPoint) -> Rerun:
        return self._trials.run([f"fail {point.call} {self._errno} {point.scope(self._persistent)}"])

    def _new_problems(self, trial: Rerun) -> list[Problem]:
        return [problem for problem in trial.problems if (problem.kind, problem.identity) not in self.found]

    def _report(self, trial: Rerun, point: FaultPoint | None) -> Iterator[str]:
        if not (problems := self._new_problems(trial)):
            return
        self.found.update((problem.kind, problem.identity) for problem in problems)
        options, failed = [*self._trials.options, "--check"], "no call"
        if self._trials.timeout and trial.exit_code == TIMED_OUT:
            options += ["--timeout", f"{self._trials.timeout:g}"]
        if point is not None:
            options += ["--fault", *trial.faults]
            if _fired(trial):
                failed = f"{point}, at {describe(trial.tallies[trial.faults[0]].stack)}"
        lines = [f"{problem.kind}: {problem.text}" for problem in problems]
        yield "\n".join([*lines, f"  Failed: {failed}", f"  Repeat: {self._trials.command_line(*options)}"])


def _fired(trial: Rerun) -> bool:
    return trial.tallies[trial.faults[0]].fired > 0
