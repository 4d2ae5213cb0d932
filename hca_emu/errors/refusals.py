"""The exceptions. A refused call raises a Refusal; a failed work request completes with a status instead."""

import errno as errnos
import operator
from typing import Any, TypeVar

T = TypeVar("T")


class Refusal(OSError):
    """A call was refused, and changed nothing. `errno` is usually EINVAL, and the subclasses have their own.

    A work request that fails after it was posted raises nothing: it completes with an error status.

    Attributes:
        what: What could not be done.
        why: The reason.
        fix: What to do about it, if there is advice.
    """

    errno: int
    default_errno = errnos.EINVAL

    def __init__(self, what: str, why: str, fix: str = "", *, errno: int | None = None, note: str = "") -> None:
        super().__init__(errno or self.default_errno, f"cannot {what}: {why}")
        self.what, self.why, self.fix, self.note = what, why, fix, note

    def __str__(self) -> str:
        name = "EOPNOTSUPP" if self.errno == errnos.EOPNOTSUPP else errnos.errorcode[self.errno]
        lines = [f"cannot {self.what} ({name})", f"Why: {self.why}", self.fix and f"Fix: {self.fix}", self.note]
        return ".\n  ".join(filter(None, lines)) + "."

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.what, self.why), {**vars(self), "errno": self.errno}


class TransitionError(Refusal):
    """A QP was not modified. `missing` and `forbidden` name the attributes at fault, if that was the reason."""

    missing: tuple[str, ...] = ()
    forbidden: tuple[str, ...] = ()


class PostError(Refusal):
    """A work request was not posted (EINVAL or ENOMEM). In a list, those before `index` stay posted."""

    index = 0


class BusyError(Refusal):
    """The object is in use (EBUSY). The message names its users."""

    default_errno = errnos.EBUSY


class ExhaustedError(Refusal):
    """A pool is empty (ENOMEM or ENOSPC). The message names its holders and the setting to raise."""

    default_errno = errnos.ENOMEM


class UnsupportedError(Refusal):
    """The device's profile lacks the feature (EOPNOTSUPP)."""

    default_errno = errnos.EOPNOTSUPP


class DeviceError(Refusal):
    """The device has failed or was removed (EIO). The message lists what is still held on it."""

    default_errno = errnos.EIO


class Postponed(Refusal):
    """A program's call is to be paused. The supervisor cannot sleep, so the calling thread does, and asks again."""

    def __init__(self, seconds: float) -> None:
        super().__init__("answer yet", "a fault pauses the call", errno=errnos.EAGAIN)
        self.seconds = seconds


class Timeout(TimeoutError):
    """A wait outlasted its timeout."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.errno = errnos.ETIMEDOUT


class InputError(ValueError):
    """A value or a file that the user gave cannot be used. A command takes any other ValueError for its own fault."""


class Deadlock(RuntimeError):
    """Every task waits for something that can no longer happen. The message says who waits for what.

    It is raised in the main flow, and the fabric can still be used afterwards.
    """


class NeedsLiveFabric(RuntimeError):
    """Code that runs in virtual time did something that works only in real time."""

    def __init__(self, what: str, why: str, fix: str = "", note: str = "") -> None:
        super().__init__(what, why, fix, note)

    def __str__(self) -> str:
        what, why, fix, note = self.args
        fixes = filter(None, ["test this code with the live_fabric fixture, which runs it in real time", fix])
        return f"cannot {what}.\n  Why: {why}.\n  Fix: {'; or '.join(fixes)}." + (f"\n  {note}" if note else "")


class Oops(Exception):
    """Kernel code followed a bad pointer in `function`, and the host has crashed."""

    def __init__(self, function: str, pointer: str) -> None:
        super().__init__(function, pointer)
        self.function, self.pointer = function, pointer

    def __str__(self) -> str:
        return f"{self.function} followed {self.pointer}"


class Cancelled(BaseException):
    """Raised inside a task that was cancelled, so that it unwinds."""


def check_range(what: str, name: str, value: int, lowest: int, highest: int, limit: str = "") -> int:
    """Return `value` as an int, or refuse it. `limit` names the profile setting that `highest` comes from."""
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"cannot {what}: {name} must be an integer, not {type(value).__name__}") from None
    if lowest <= number <= highest:
        return number
    if limit and number > highest:
        why = f"{name} is {number}, and the device's {limit} is {highest}"
    else:
        why = f"{name} is {number}, which is out of range"
    raise Refusal(what, why, f"keep {name} between {lowest} and {highest}")


def check_type(what: str, name: str, value: object, kind: type[T]) -> T:
    if not isinstance(value, kind):
        article = "an" if kind.__name__.startswith((*"AEIO", "MC")) else "a"
        raise TypeError(f"cannot {what}: {name} must be {article} {kind.__name__}, not {type(value).__name__}")
    return value


def check_function(what: str, name: str, value: object) -> None:
    """A callback that is no function would otherwise fail much later, in a timer."""
    if not callable(value):
        raise TypeError(f"cannot {what}: {name} must be a function, not {type(value).__name__}")
