"""What all faults share: beginning, ending, and having to fire."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Self

from ..sim import Timer, to_ns
from .options import STARTS

if TYPE_CHECKING:
    from .plan import Faults


class UnfiredFault(AssertionError):
    """A fault was asked for and never happened, so whatever it was meant to test was not tested."""


def _keyword(name: str, value: object) -> str:
    if isinstance(value, tuple):
        value = ":".join(map(str, value))
    return name if value is True else f"{name}={getattr(value, '__name__', value)}"


class Fault:
    """One injected fault, from a method of `Faults`.

    As a context manager it is removed at the end of the block, and raises `UnfiredFault` unless it has fired by then.
    """

    def __init__(self, plan: "Faults", action: str, options: Mapping[str, Any]) -> None:
        self.plan = plan
        self.options = options
        self.id = 0  # once it is in the plan
        self.active = False
        self.removed = False
        self.trigger: Fault | None = None  # fires in order to begin this one
        self.on_fire: Callable[[], object] | None = None
        self.text = " ".join([action, *(_keyword(name, value) for name, value in options.items())])
        self._matched = self._fired = 0
        self._timers: list[Timer] = []

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        return f"<Fault {self}: fired {self.fired} times>"

    @property
    def state(self) -> str:
        """One of `"waiting"` (to begin), `"active"` and `"ended"`."""
        return "ended" if self.removed else "active" if self.active else "waiting"

    @property
    def fired(self) -> int:
        """How many calls, packets or objects it has hit."""
        return self._fired

    @property
    def matched(self) -> int:
        """How many calls or packets it could have hit."""
        return self._matched

    @property
    def label(self) -> str:
        """Its name in the explorer's reports.

        :meta private:
        """
        return f"fault {self.id} ({self.text})"

    def is_chosen(self, occasion: str) -> bool:
        """:meta private:"""
        return not self.options.get("maybe") or self.plan.scheduler.allows(self.label, occasion)

    def schedule(self) -> None:
        """:meta private:"""
        if "until" in self.options:
            self._call_at(self.options["until"], self.remove)
        if "at" in self.options:
            self._call_at(self.plan.scheduler.pick(self.options["at"], f"the wait for {self.label}"), self.begin)
        elif self.trigger is not None:
            self.trigger.on_fire = self.begin
            self.trigger.begin()
        else:
            self.begin()

    def _call_at(self, seconds: float, callback: Callable[[], object]) -> None:
        scheduler = self.plan.scheduler
        when_ns = scheduler.started_ns + to_ns(seconds)
        if when_ns <= scheduler.now_ns:
            callback()
        else:
            self._timers.append(scheduler.call_at(when_ns, callback))

    def begin(self) -> None:
        """:meta private:"""
        if not self.removed:
            self.active = True
            self._begin()

    def remove(self) -> None:
        """Stop the fault. If it has not fired, that still fails the run."""
        was_active, self.active, self.removed = self.active, False, True
        for timer in self._timers:
            timer.cancel()
        if self.trigger is not None:
            self.trigger.remove()
        if was_active:
            self._end()

    def _begin(self) -> None:
        raise NotImplementedError

    def _end(self) -> None:
        """Undo `_begin`, for a fault that lasts."""

    def complaint(self) -> str | None:
        """:meta private:"""
        if self.fired or self.options.get("optional") or self.options.get("maybe"):
            return None
        if self.trigger is not None and not self.trigger.fired:
            return f"`{self}` never began: what it waits for came {self.trigger.matched} time(s)"
        if not (self.active or self.removed):
            return f"`{self}` never began: its time did not come"
        return f"`{self}` never fired: it matched {self.matched} time(s)"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *rest: object) -> None:
        self.remove()
        if error_type is None and (complaint := self.complaint()):
            self.plan.excuse(self)
            raise UnfiredFault(complaint)


class OneShotFault(Fault):
    """A fault that acts once, such as a link flap. `happen` does that, and returns how many objects it hit."""

    def __init__(self, plan: "Faults", action: str, options: Mapping[str, Any], happen: Callable[[Fault], int]) -> None:
        super().__init__(plan, action, options)
        self._happen = happen

    def _begin(self) -> None:
        if self.options.get("maybe") and not self.options.keys() & STARTS:
            self.plan.scheduler.offer(self.label, self._fire)
        elif self.is_chosen("when it is due"):
            self._fire()

    def _fire(self) -> None:
        if self.removed:
            return
        if self.plan.trace.recorder:
            self.plan.trace.recorder.fault("", self)
        self._matched = self._fired = self._happen(self)
