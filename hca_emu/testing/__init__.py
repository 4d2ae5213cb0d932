"""Testing code that uses RDMA: exploration, replay, leak checks, and what the pytest plugin is made of."""

from .leaks import Leak, LeakError, check_leaks, leaks, note_origins
from .pair import Endpoint, Pair
from .sweeps import SweepError, sweep

__all__ = ["Endpoint", "Leak", "LeakError", "Pair", "SweepError", "check_leaks", "leaks", "note_origins", "sweep"]
