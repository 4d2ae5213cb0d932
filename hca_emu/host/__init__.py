"""What a host's kernel keeps apart from its devices: the log, processes and pinned memory."""

from .kernel_log import KernelLog, LogLine
from .memory import AddressSpace, Buffer, Pin, pages_touched
from .pinning import PinnedPages, parse_memlock, parse_size
from .process import Process, owner_number

__all__ = [
    "AddressSpace",
    "Buffer",
    "KernelLog",
    "LogLine",
    "Pin",
    "PinnedPages",
    "Process",
    "owner_number",
    "pages_touched",
    "parse_memlock",
    "parse_size",
]
