"""Testing code that uses RDMA: exploration, replay, leak checks, and what the pytest plugin is made of."""

from ..errors.internal import InternalError
from .functions import ScheduleFailed, explore, replay
from .leaks import Leak, LeakError, check_leaks, excuse, leaks, note_origins
from .pair import Endpoint, Pair
from .replays import Diverged
from .schedule import Hang
from .search import Coverage
from .sweeps import SweepError, sweep
from .tokens import TokenError
from .trial import Trial

__all__ = [
    "Coverage",
    "Diverged",
    "Endpoint",
    "Hang",
    "InternalError",
    "Leak",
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
