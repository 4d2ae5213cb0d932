"""What a host's kernel keeps apart from its devices: the log, processes and memory, and the base of Host and Fabric."""

from .closing import Closeable, ClosesOnExit
from .kernel_log import KernelLog
from .memory import AddressSpace, Buffer, Pin, pages_touched
from .pinning import PinnedPages, parse_size
from .process import Process, program_number
