"""Findings: their type, the audits for misuse that hardware often lets pass, and the leak checker."""

from .auditor import Auditor
from .finding import NAMES, Finding
from .report import Findings, FindingsError, FindingWarning

__all__ = ["NAMES", "Auditor", "Finding", "FindingWarning", "Findings", "FindingsError"]
