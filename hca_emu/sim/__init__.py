"""The clock, tasks that take turns, and the things they wait on."""

from .scheduler import Scheduler, Timer, to_ns
from .sync import Condition, Event, Lock, Queue
from .task import Task

__all__ = ["Condition", "Event", "Lock", "Queue", "Scheduler", "Task", "Timer", "to_ns"]
