"""The clock, tasks that take turns, and the things they wait on."""

from .delays import Between, Delay, check_delay, to_ns
from .scheduler import Scheduler, Timer
from .sync import Condition, Event, Lock, Queue
from .task import Task
