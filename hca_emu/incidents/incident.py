"""What an incident is: a scenario with knobs, and the settings that upstream's fixes amount to."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from .. import Host
from ..errors import InputError

Value = bool | int | float


class Knob(NamedTuple):
    default: Value
    help: str
    limits: tuple[float, float] = (-math.inf, math.inf)

    def check(self, name: str, value: Value) -> Value:
        if not self.limits[0] <= value <= self.limits[1]:
            raise InputError(f"{name} must be between {self.limits[0]} and {self.limits[1]}, not {value}")
        return value

    def parse(self, name: str, text: str) -> Value:
        try:
            if isinstance(self.default, bool):
                return {"true": True, "1": True, "false": False, "0": False}[text.lower()]
            value = int(text, 16) if text.lower().startswith("0x") else type(self.default)(text)
            if math.isfinite(value):
                return value
        except (KeyError, ValueError, OverflowError):
            pass
        kind = {bool: "true or false", int: "a whole number", float: "a number"}[type(self.default)]
        raise InputError(f"{name} must be {kind}, not {text!r}")


class Outcome(NamedTuple):
    logs: Mapping[str, str]  # kernel logs and programs' output, by title
    failed: bool
    story: list[str]  # what happened in this run and why, a sentence or two each

    @property
    def log(self) -> str:
        return "\n".join(self.logs.values())


def kernel_logs(*hosts: Host) -> dict[str, str]:
    """Those that have anything in them."""
    return {f"Kernel log of {host}": text for host in hosts if (text := str(host.log))}


class Incident(NamedTuple):
    name: str
    summary: str
    knobs: Mapping[str, Knob]
    fixes: Mapping[str, Value]
    scenario: Callable[..., Outcome]
    established: tuple[str, ...]  # what the report shows
    inferred: tuple[str, ...]  # what the model adds, from the sources of that time

    def parse(self, assignments: Iterable[str]) -> dict[str, Value]:
        """Turn KEY=VALUE strings into keywords for run."""
        settings = {}
        for assignment in assignments:
            name, _, text = (part.strip() for part in assignment.partition("="))
            settings[name] = self._knob(name).parse(name, text)
        return settings

    def _knob(self, name: str) -> Knob:
        if name not in self.knobs:
            raise InputError(f"{self.name} has no knob {name!r}; it has {', '.join(self.knobs)}")
        return self.knobs[name]

    def run(self, *, fixed: bool = False, **settings: Value) -> Outcome:
        defaults = {name: knob.default for name, knob in self.knobs.items()}
        chosen = {name: self._knob(name).check(name, value) for name, value in settings.items()}
        return self.scenario(**{**defaults, **(self.fixes if fixed else {}), **chosen})
