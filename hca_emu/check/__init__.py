"""Misuse that hardware often lets pass, reported with its place even when the run succeeds."""

from .auditor import Auditor
from .report import NAMES, Finding, Findings, FindingsError, FindingWarning

__all__ = ["NAMES", "Auditor", "Finding", "FindingWarning", "Findings", "FindingsError"]
