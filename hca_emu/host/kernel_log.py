"""A host's dmesg."""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from ..sim import Scheduler
from ..trace import Trace

_CAPACITY = 10_000


class LogLine(NamedTuple):
    time: float
    text: str

    def __str__(self) -> str:
        return f"[{self.time:12.6f}] {self.text}"


class KernelLog:
    """A host's kernel log, `host.log`: the latest 10,000 lines, stamped with the seconds since the host booted.

    Print it, iterate over its lines, or search them with `"text" in log`.
    """

    def __init__(self, scheduler: Scheduler, trace: Trace, host: str) -> None:
        self._host = host
        self._scheduler = scheduler
        self._trace = trace
        self._boot_ns = scheduler.now_ns
        self._lines: deque[LogLine] = deque(maxlen=_CAPACITY)

    def write(self, text: str, level: str = "error") -> None:
        """Add a line. `level` is `"error"` or `"info"`."""
        self._lines.append(LogLine((self._scheduler.now_ns - self._boot_ns) / 1e9, text))
        if recorder := self._trace.recorder:
            recorder.log(self._host, text, level)

    def __iter__(self) -> Iterator[LogLine]:
        return iter(self._lines)

    def __contains__(self, text: str) -> bool:
        return any(text in line.text for line in self._lines)

    def __str__(self) -> str:
        return "\n".join(map(str, self._lines))
