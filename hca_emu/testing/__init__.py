"""Testing code that uses RDMA: exploration, replay, leak checks, and what the pytest plugin is made of."""

from ..check.leaks import LeakError, check_leaks, excuse, leaks, note_origins
from ..errors.internal import InternalError
from ..explore.replays import Diverged
from ..explore.schedule import Hang
from ..explore.search import Coverage
from ..explore.sweep_function import SweepError, sweep
from ..explore.tokens import TokenError
from ..explore.trial import Trial
from .functions import ScheduleFailed, explore, replay
from .pair import Endpoint, Pair

__all__ = [
    "Coverage",
    "Diverged",
    "Endpoint",
    "Hang",
    "InternalError",
    "LeakError",
    "Pair",
    "ScheduleFailed",
    "SweepError",
    "TokenError",
    "Trial",
    "check_leaks",
    "excuse",
    "explore",
    "leaks",
    "note_origins",
    "replay",
    "sweep",
]
