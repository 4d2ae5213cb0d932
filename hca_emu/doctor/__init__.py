"""`hca-emu doctor`: what a run needs of the machine, and what would take a program out of it."""

from .machine import check_machine
from .program import check_command
from .result import Level, Result

__all__ = ["Level", "Result", "check_command", "check_machine"]
