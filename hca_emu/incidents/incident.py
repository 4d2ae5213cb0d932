"""What an incident is: a scenario with knobs, and the settings that upstream's fixes amount to."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from .. import KernelLog

Value = bool | int | float


class Knob(NamedTuple):
    default: Value
    help: str

    def parse(self, name: str, text: str) -> Value:
        try:
            if isinstance(self.default, bool):
                return {"true": True, "1": True, "false": False, "0": False}[text.lower()]
            value = type(self.default)(text)
            if math.isfinite(value):
                return value
        except (KeyError, ValueError, OverflowError):
            pass
        kind = {bool: "true or false", int: "a whole number", float: "a number"}[type(self.default)]
        raise ValueError(f"{name} must be {kind}, not {text!r}")


class Outcome(NamedTuple):
    log: KernelLog
    failed: bool
    story: list[str]  # what happened and why, a sentence or two each


class Incident(NamedTuple):
    name: str
    summary: str
    knobs: Mapping[str, Knob]
    fixes: Mapping[str, Value]
    scenario: Callable[..., Outcome]

    def parse(self, assignments: Iterable[str]) -> dict[str, Value]:
        """Turn KEY=VALUE strings into keywords for run."""
        settings = {}
        for assignment in assignments:
            name, _, text = (part.strip() for part in assignment.partition("="))
            if name not in self.knobs:
                raise ValueError(f"{self.name} has no knob {name!r}; it has {', '.join(self.knobs)}")
            settings[name] = self.knobs[name].parse(name, text)
        return settings

    def run(self, *, fixed: bool = False, **settings: Value) -> Outcome:
        defaults = {name: knob.default for name, knob in self.knobs.items()}
        return self.scenario(**{**defaults, **(self.fixes if fixed else {}), **settings})
