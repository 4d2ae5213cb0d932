"""Reads the kernel's allocation failure and OOM dumps, explains them, and turns them into a host's memory."""

from .diagnosis import Diagnosis, Verdict, ZoneDiagnosis, diagnose, memory_state
from .dump import Dump
from .text import MAX_LOG_BYTES, LogError, read_log

__all__ = [
    "MAX_LOG_BYTES",
    "Diagnosis",
    "Dump",
    "LogError",
    "Verdict",
    "ZoneDiagnosis",
    "diagnose",
    "memory_state",
    "read_log",
]
