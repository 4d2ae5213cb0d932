"""The outcome of one check."""

import enum
from typing import NamedTuple


class Severity(enum.StrEnum):
    OK = "ok"
    NOTE = "note"  # it may matter
    PROBLEM = "problem"  # a run would fail, or would not have the program in it


class Result(NamedTuple):
    level: Severity
    text: str
    fix: str = ""
