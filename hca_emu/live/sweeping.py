"""`hca-emu sweep`: fail each of a command's fallible calls in turn."""

from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor

from ..faults.census import Point
from .places import describe
from .trials import Trial, Trials, Unsearchable, fails_by_itself
from .witness import Problem


class Sweep:
    def __init__(self, trials: Trials, errno: str, persistent: bool, progress: Callable[[str], object]) -> None:
        self._trials, self._errno, self._persistent, self._progress = trials, errno, persistent, progress
        self._known: set[tuple[str, str]] = set()
        self.points: list[Point] = []
        self.missed: list[Point] = []  # calls of the first run that did not come again

    def findings(self, calls: Collection[str], per_site: int, jobs: int) -> Iterator[str]:
        """Each mistake once, with the first call whose failure showed it."""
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

    def _run_all(self, jobs: int) -> Iterator[tuple[Point, Trial]]:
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

    def _fail(self, point: Point) -> Trial:
        return self._trials.run([f"fail {point.call} {self._errno} {point.scope(self._persistent)}"])

    def _new_problems(self, trial: Trial) -> list[Problem]:
        return [problem for problem in trial.problems if (problem.kind, problem.identity) not in self._known]

    def _report(self, trial: Trial, point: Point | None) -> Iterator[str]:
        for problem in self._new_problems(trial):
            self._known.add((problem.kind, problem.identity))
            options = [*self._trials.options, "--check"]
            if problem.kind == "hang" and self._trials.timeout:
                options += ["--timeout", f"{self._trials.timeout:g}"]
            failed = "no call"
            if point is not None:
                options += ["--fault", *trial.faults]
                if _fired(trial):
                    failed = f"{point}, at {describe(trial.tallies[trial.faults[0]].stack)}"
            yield f"{problem.kind}: {problem.text}\n  Failed: {failed}\n  Repeat: {self._trials.command_line(*options)}"


def _fired(trial: Trial) -> bool:
    return trial.tallies[trial.faults[0]].fired > 0
