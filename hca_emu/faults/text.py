"""A fault as one line of text: the name of a method of Faults, its arguments, and its keywords as KEY=VALUE."""

import re
import shlex
from collections.abc import Callable
from typing import Any, NamedTuple

from ..errors import Refusal
from ..host import parse_size
from .options import choose

_SECONDS_IN = {"": 1, "s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}


class _FaultSyntax(NamedTuple):
    read: Callable[[str], Any]  # raises ValueError
    expected: str


def _seconds(text: str) -> float:
    number, unit = re.split(r"(?=[mun]?s$)|$", text.lower(), maxsplit=1)
    if not 0 <= float(number) <= 1e9:
        raise ValueError
    return float(number) / _SECONDS_IN[unit]


def _size(text: str) -> int:
    if (size := parse_size(text)) is None:
        raise ValueError
    return size


def _numbered_call(text: str) -> tuple[str, int]:
    name, _, nth = text.partition(":")
    return name, int(nth or 1)


_NAME = _FaultSyntax(str, "a name")
_HOSTS = _FaultSyntax(lambda text: text.split(","), "names with commas between")
_DURATION = _FaultSyntax(_seconds, "a time such as 2, 0.5s or 20ms")
_NUMBER = _FaultSyntax(lambda text: int(text, 16 if text.lower().startswith("0x") else 10), "a whole number")
_FLAG = _FaultSyntax(lambda text: bool(("false", "true").index(text.lower())), "true or false")

_ACTIONS: dict[str, dict[str, _FaultSyntax]] = {
    "fail": {"CALL": _NAME, "[ERRNO]": _NAME},
    "pause": {"CALL": _NAME, "SECONDS": _DURATION},
    "drop": {},
    "delay": {"SECONDS": _DURATION},
    "duplicate": {"[LAG]": _DURATION},
    "corrupt": {},
    "hold": {},
    "partition": {"HOSTS": _HOSTS, "OTHER_HOSTS": _HOSTS},
    "fail_send": {"STATUS": _NAME},
    "fail_recv": {"STATUS": _NAME},
    "flap": {"HOST": _NAME, "[SECONDS]": _DURATION},
    "kill": {"HOST": _NAME},
    "event": {"EVENT": _NAME, "HOST": _NAME},
}
_FLAGS = ("optional", "maybe", "one_way", "undetected", "remove", "mad")  # may stand without a value
_KEYWORDS = {
    **dict.fromkeys(_FLAGS, _FLAG),
    **dict.fromkeys(("host", "program", "src", "dst", "kind", "transport", "mad", "method", "at_mad"), _NAME),
    **dict.fromkeys(("nth", "after", "times", "instance", "qp", "at_packet"), _NUMBER),
    **dict.fromkeys(("at", "until"), _DURATION),
    "chance": _FaultSyntax(
        lambda text: float(text[:-1]) / 100 if text.endswith("%") else float(text), "like 0.01 or 1%"
    ),
    "at_byte": _FaultSyntax(_size, "a size such as 4096 or 32M"),
    "at_call": _FaultSyntax(_numbered_call, "CALL or CALL:N"),
}


def _read(what: str, name: str, kind: _FaultSyntax, text: str) -> Any:
    try:
        if text:
            return kind.read(text)
    except ValueError:
        pass
    raise Refusal(what, f"{name} is {text!r}, and must be {kind.expected}")


def parse(text: str, now: float) -> tuple[str, list[Any], dict[str, Any]]:
    """The method, its arguments and its keywords. A time that begins with + counts from `now`."""
    what = f"add the fault `{text}`"
    try:
        action, *words = shlex.split(re.sub(r"\s*=\s*", "=", text)) or [""]
    except ValueError:
        raise Refusal(what, "a quote is not closed") from None
    action = choose(what, "kind of fault", action, _ACTIONS)
    parameters, given, options = _ACTIONS[action], [], {}
    for word in words:
        key, equals, value = word.partition("=")
        if not equals and key.lower().replace("-", "_") not in _FLAGS:
            given.append(word)
            continue
        if (key := choose(what, "keyword", key, _KEYWORDS)) in options:
            raise Refusal(what, f"{key} is given twice")
        options[key] = _read(what, key, _KEYWORDS[key], value) if equals else True
        if key in ("at", "until") and value.startswith("+"):
            options[key] += now
    if not sum(not name.startswith("[") for name in parameters) <= len(given) <= len(parameters):
        usage = " ".join([action, *parameters, "[KEY=VALUE]..."])
        raise Refusal(what, f"it has {len(given)} argument(s)", f"write `{usage}`")
    kinds = zip(parameters.items(), given, strict=False)
    return action, [_read(what, name.strip("[]"), kind, word) for (name, kind), word in kinds], options
