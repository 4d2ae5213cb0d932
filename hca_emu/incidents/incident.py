"""What an incident is: a scenario with knobs, and the settings that upstream's fixes amount to."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from .. import Host
from ..errors import InputError

Value = bool | int | float


class Knob(NamedTuple):
    """One setting of an incident, with its default, its description, and its lowest and highest values."""

    default: Value
    help: str
    limits: tuple[float, float] = (-math.inf, math.inf)

    def check(self, name: str, value: Value) -> Value:
        """Return the value, unless it is outside the limits.

        :meta private:
        """
        if not self.limits[0] <= value <= self.limits[1]:
            raise InputError(f"{name} must be between {self.limits[0]} and {self.limits[1]}, not {value}")
        return value

    def parse(self, name: str, text: str) -> Value:
        """Read a value of the default's type from text.

        :meta private:
        """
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
    """The result of running an incident.

    Attributes:
        logs: Kernel logs and programs' output, by title.
        failed: Whether the failure happened.
        story: What happened in this run and why, in steps of a sentence or two.
    """

    logs: Mapping[str, str]
    failed: bool
    story: list[str]

    @property
    def log(self) -> str:
        """All the logs, as one text."""
        return "\n".join(self.logs.values())


def kernel_logs(*hosts: Host) -> dict[str, str]:
    """Those that have anything in them."""
    return {f"Kernel log of {host}": text for host in hosts if (text := str(host.log))}


class Incident(NamedTuple):
    """A reported failure, as a scenario that can be run.

    Attributes:
        name: Its name in `INCIDENTS` and for `hca-emu repro`.
        summary: The failure in one line.
        knobs: Its settings, by name.
        fixes: The settings that upstream's fixes amount to.
        scenario: The function that runs it, which takes every knob as a keyword.
        established: What the report shows.
        inferred: What the model adds, from the sources of that time.
    """

    name: str
    summary: str
    knobs: Mapping[str, Knob]
    fixes: Mapping[str, Value]
    scenario: Callable[..., Outcome]
    established: tuple[str, ...]
    inferred: tuple[str, ...]

    def parse(self, assignments: Iterable[str]) -> dict[str, Value]:
        """Turn KEY=VALUE strings into keywords for `run`.

        Raises:
            InputError: There is no such knob, or a value is not of its type.
        """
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
        """Run it on a fabric of its own. `fixed` applies `fixes`, and keywords set knobs on top of that.

        Raises:
            InputError: There is no such knob, or a value is outside its limits.
        """
        defaults = {name: knob.default for name, knob in self.knobs.items()}
        chosen = {name: self._knob(name).check(name, value) for name, value in settings.items()}
        return self.scenario(**{**defaults, **(self.fixes if fixed else {}), **chosen})
