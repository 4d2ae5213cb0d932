"""Where in the user's code something happened."""

import linecache
import os
import sys
from types import FrameType
from typing import NamedTuple

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LIBRARY = os.path.dirname(os.__file__) + os.sep
_PLUMBING = (_PACKAGE, _LIBRARY + "contextlib", _LIBRARY + "threading", "<frozen ")


class CallSite(NamedTuple):
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        inside = self.file.startswith(os.path.join(os.getcwd(), ""))
        return (os.path.relpath(self.file) if inside else self.file) + (f":{self.line}" if self.line else "")

    @property
    def source(self) -> str:
        return linecache.getline(self.file, self.line).strip()


def is_users(file: str) -> bool:
    return not file.startswith(_PLUMBING)


def is_test_runners(file: str) -> bool:
    return any(f"/{package}/" in file for package in ("_pytest", "pluggy", "unittest"))


def caller(frame: FrameType | None = None) -> CallSite | None:
    """The innermost line outside this package, from `frame` or the caller outwards. None in the library's own tasks."""
    frame = frame or sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        if is_users(code.co_filename):
            return CallSite(code.co_filename, frame.f_lineno, code.co_name)
        frame = frame.f_back
    return None
