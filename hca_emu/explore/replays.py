"""Following a token, and noticing when the code no longer does what it did."""

from ..fabric import Fabric
from ..sim.explored import ChoiceKind, ChoicePoint
from ..trace.callers import callsite_of
from ..trace.callsites import CallSite
from .schedule import Schedule
from .tokens import Token, fingerprint, name_code

_WHY = (
    "\n  Why: the code or its settings have changed, or it depends on something that the fabric does not control, such"
    " as real time, an unseeded random number or the order of a set."
    "\n  Fix: explore again. After a fix, that is also what shows that the race has gone."
)


class Diverged(AssertionError):
    """A replay was not the run that its token recorded."""


class Replay(Schedule):
    """It also notes the line of each task's point, for the story."""

    reported = True

    def __init__(self, token: Token) -> None:
        super().__init__((), token.max_steps)
        self.token = token
        self.fabric: Fabric | None = None  # once its Trial has made it
        self.callsites: list[CallSite | None] = []

    def decide(self, point: ChoicePoint) -> int:
        fabric = self.fabric
        in_a_task = point.kind in (ChoiceKind.TASK, ChoiceKind.RANGE)
        self.callsites.append(
            callsite_of(fabric.trace.callers.here())
            if fabric and in_a_task and not fabric.scheduler.in_callback
            else None
        )
        return self.token.deviations.get((name_code(point.who), point.nth), 0)

    def divergence(self) -> Diverged | None:
        """The error to raise if the recorded order could not be brought about."""
        wanted, taken = self.token.deviations, self.deviations
        if len(taken) < len(wanted):
            how = f"only {len(taken)} of its {len(wanted)} deviation(s) could be taken"
        elif [deviation.delay_ns for deviation in taken] != list(wanted.values()):
            how = "a recorded delay is no longer possible"
        elif taken and fingerprint(self.points[: taken[-1].position + 1]) != self.token.lead_in:
            how = "what led up to its deviations is not what was recorded"
        else:
            return None
        return Diverged(f"the replay diverged: {how}.{_WHY}")

    def caveat(self) -> str:
        """A line if the order was brought about and the code then did something else, as it may after a fix."""
        if fingerprint(self.points[: self.token.length]) == self.token.whole:
            return ""
        return "The replay took every deviation as recorded, and diverged after the last.\n"


def unrepeatable(failure: object) -> Diverged:
    return Diverged(f"a schedule failed, and passed when it was run again. The failure was:\n  {failure}{_WHY}")
