"""`hca-emu explore`: look for delays that make a command fail, and then for the fewest that do."""

import itertools
import math
import random
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ..errors.internal import INTERNAL_ERROR, InternalError
from ..faults.names import OBSERVABLE_CALLS
from ..faults.options import MOST
from ..trace.backtraces import describe
from .reruns import Rerun, Reruns, fails_by_itself
from .sweep import Unsearchable

_CM_MESSAGES = ("REQ", "REP", "RTU", "REJ", "MRA", "DREQ", "DREP", "SIDR_REQ", "SIDR_REP")
_PER_SITE = 4
_FIRST_ATTEMPTS = 3  # listing the calls slows them, and that alone may lose a race
_RARE_KINDS = ("delay", "pause completion", "pause get_async_event")
_SHARES = (1 / 16, 1 / 8, 1 / 4, 1 / 3)  # of the candidates, in one run
_MOST_DELAYS = 32
_SHORTEST = 1 / 25  # of the longest delay
_ATTEMPTS = 2  # before a set of delays counts as harmless
_STRETCHES = (2, 4, 1)
_CONVINCING = 4  # failures in a row


class Delay(NamedTuple):
    action: str
    scope: str
    what: str
    stack: str = ""
    milliseconds: int = 0

    @property
    def fault(self) -> str:
        """Optional, since a run that fails may end before it gets there."""
        return f"{self.action} {self.milliseconds}ms {self.scope} optional"

    def __str__(self) -> str:
        return f"{self.milliseconds} ms before {self.what}" + (f", at {describe(self.stack)}" if self.stack else "")


def failure(trial: Rerun) -> str | None:
    """What went wrong. Leaks are a sweep's business."""
    finding = next((finding for finding in trial.findings if finding.kind != "leak"), None)
    if finding is not None:
        return f"{finding.kind}: {finding.text}"
    return f"the command ends with status {trial.exit_code}" if trial.exit_code else None


def _deal(dice: random.Random, candidates: list[Delay]) -> Iterator[list[Delay]]:
    """From a shuffled pack, so that each has had a turn before any has two."""
    while True:
        pack = dice.sample(candidates, len(candidates))
        while pack:
            size = min(math.ceil(len(candidates) * dice.choice(_SHARES)), _MOST_DELAYS)
            hand, pack = pack[:size], pack[size:]
            yield hand


class Exploration:
    def __init__(self, trials: Reruns, progress: Callable[[str], object]) -> None:
        self._trials, self._progress = trials, progress
        self.candidates = self._find_candidates()
        self.runs = 0
        self.failed: Rerun | None = None  # the latest that did

    def _find_candidates(self) -> list[Delay]:
        counters = {name: f"drop mad=cm.{name} after={MOST} optional" for name in _CM_MESSAGES}
        calls = [name for name in OBSERVABLE_CALLS if name != "poll_cq"]  # how often it comes is a matter of timing
        for _ in range(_FIRST_ATTEMPTS):
            if not failure(first := self._trials.first(calls, _PER_SITE, list(counters.values()))):
                break
        else:
            raise fails_by_itself(first)
        candidates = [Delay(f"pause {one.call}", one.scope(), str(one), stack) for one, stack in first.points.items()]
        if not candidates:
            raise Unsearchable("there is nothing to explore: the command made no call to an emulated device")
        for name, counter in counters.items():
            count = first.tallies[counter].matched
            for nth in sorted({*range(1, min(count, _PER_SITE)), count} - {0}):
                candidates.append(Delay("delay", f"mad=cm.{name} nth={nth}", f"CM {name} number {nth} arrives"))
        return candidates

    def _fails(self, delays: list[Delay]) -> bool:
        trial = self._trials.run([delay.fault for delay in delays])
        if failure(trial):
            self.failed = trial
        return trial is self.failed

    def _hands(self, dice: random.Random) -> Iterator[list[Delay]]:
        """Each kind of delay has runs to itself, so that the many verb calls do not drown the rest; then all mix."""
        kinds: dict[str, list[Delay]] = {}
        for delay in self.candidates:
            kinds.setdefault(delay.action if delay.action in _RARE_KINDS else "verbs", []).append(delay)
        dealers = [_deal(dice, pack) for pack in (*kinds.values(), self.candidates)]
        order = {delay: place for place, delay in enumerate(self.candidates)}
        return (sorted(next(dealer), key=order.__getitem__) for dealer in itertools.cycle(dealers))

    def search(self, seed: int, runs: int, longest_seconds: float) -> list[Delay] | None:
        dice = random.Random(seed)
        for hand in itertools.islice(self._hands(dice), runs):
            self.runs += 1
            lengths = (longest_seconds * _SHORTEST ** (dice.random() ** 2) for _ in hand)
            delays = [one._replace(milliseconds=max(round(1e3 * s), 1)) for one, s in zip(hand, lengths, strict=True)]
            self._progress(f"[{self.runs}/{runs}] {len(delays)} delay(s)")
            if self._fails(delays):
                return delays
        return None

    def shrink(self, delays: list[Delay]) -> list[Delay]:
        """Leave out ever smaller runs of them, while the rest still fail."""
        size = max(len(delays) // 2, 1)
        while size:
            start = 0
            while start < len(delays):
                self._progress(f"shrinking: {len(delays)} delay(s)")
                rest = delays[:start] + delays[start + size :]
                if any(self._fails(rest) for _ in range(_ATTEMPTS)):
                    delays = rest
                else:
                    start += size
            size //= 2
        return delays

    def stretch(self, delays: list[Delay]) -> list[Delay]:
        """Longer delays leave less to the operating system, unless the race needs them as they are."""
        for factor in _STRETCHES:
            self._progress(f"trying the delays {factor} times as long")
            longer = [delay._replace(milliseconds=delay.milliseconds * factor) for delay in delays]
            if factor == 1 or all(self._fails(longer) for _ in range(_CONVINCING)):
                break
        return longer

    def reproductions(self, delays: list[Delay], config: str, runs: int) -> int:
        """With the file itself, where the command's own status tells of the failure."""
        assert self.failed is not None
        count, by_status = 0, self.failed.exit_code != 0
        for number in range(1, runs + 1):
            self._progress(f"[{number}/{runs}] replaying {config}")
            if not by_status:
                count += self._fails(delays)
                continue
            exit_code, output = self._trials.run_with(["--config", config])
            if exit_code == INTERNAL_ERROR != self.failed.exit_code:
                raise InternalError(output.strip())
            count += exit_code != 0
        return count
