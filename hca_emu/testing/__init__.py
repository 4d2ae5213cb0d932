"""Testing code that uses RDMA: exploration, replay, leak checks, and what the pytest plugin is made of."""

from .leaks import Leak, LeakError, check_leaks, leaks, note_origins
from .pair import Endpoint, Pair

__all__ = ["Endpoint", "Leak", "LeakError", "Pair", "check_leaks", "leaks", "note_origins"]
