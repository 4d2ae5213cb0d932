"""What happened, as typed events: kept in memory, written as JSON lines, or captured as packets."""

from .callers import Callers, Site
from .trace import Trace
