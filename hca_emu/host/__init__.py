"""What a host's kernel keeps apart from its devices: the log, processes and pinned memory."""

from .kernel_log import KernelLog, LogLine
from .memory import AddressSpace, Buffer, Pin, pages_touched
from .process import Process

__all__ = ["AddressSpace", "Buffer", "KernelLog", "LogLine", "Pin", "Process", "pages_touched"]
