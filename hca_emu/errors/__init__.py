"""Refusals, the words for what the engine reports, and the checks on users' files."""

from .._engine import ClosedError
from .causes import explain_completion, explain_event, refusal_from, require_infiniband, word
from .refusals import (
    BusyError,
    Cancelled,
    Deadlock,
    DeviceError,
    ExhaustedError,
    InputError,
    NeedsLiveFabric,
    Oops,
    PostError,
    Postponed,
    Refusal,
    Timeout,
    TransitionError,
    UnsupportedError,
    check_function,
    check_range,
    check_type,
)

# Tracebacks name exceptions as users import them.
for _kind in (Refusal, *Refusal.__subclasses__(), Cancelled, ClosedError, Deadlock, NeedsLiveFabric, Oops, Timeout):
    _kind.__module__ = "hca_emu"
