"""Programs see only an errno or a status. This keeps the reasons, for the person who runs them."""

import contextlib
import sys
from collections import deque

_KEPT = 8


def say(text: str) -> None:
    with contextlib.suppress(OSError):
        print(f"hca-emu: {text}", file=sys.stderr, flush=True)


class Explanations:
    def __init__(self, streaming: bool) -> None:
        self._streaming = streaming
        self._latest: deque[tuple[str, int]] = deque(maxlen=_KEPT)  # each with how often it came in a row
        self._total = 0

    def add(self, text: str) -> None:
        if self._streaming:
            say(text)
        elif self._latest and self._latest[-1][0] == text:
            self._latest[-1] = text, self._latest[-1][1] + 1
        else:
            self._latest.append((text, 1))
            self._total += 1

    def print_latest(self) -> None:
        if self._total > _KEPT:
            say(f"these are the last {_KEPT} of {self._total} explanations; -v shows them all.")
        for text, count in self._latest:
            say(text + (f"\n  This happened {count} times in a row." if count > 1 else ""))
