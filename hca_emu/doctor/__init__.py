"""`hca-emu doctor`: what a run needs of the machine, and what would take a program out of it."""

from .machine import check_machine
from .program import check_command
from .result import Result, Severity

__all__ = ["Result", "Severity", "check_command", "check_machine"]
