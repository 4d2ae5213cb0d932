"""A process: the owner of contexts and of an address space."""

import os
import zlib
from typing import TYPE_CHECKING

from .._engine import SUPERVISOR_SPACE
from .closing import Closeable
from .memory import AddressSpace
from .pinning import ResidentSet

if TYPE_CHECKING:
    from .base import BaseHost


def program_number(name: str) -> int:
    """What stands for a program's name or path in fault rules. Linux keeps 15 bytes of a name."""
    return zlib.crc32(os.fsencode(os.path.basename(name))[:15]) or 1


class Process:
    """An owner of contexts, made by `Host.add_process`. Python code runs in its host's first one by default.

    Attributes:
        instance: Its number among the host's processes of its name. Unlike a pid, it is the same in the next run.
        in_kernel: Whether it is a kernel thread, whose queues the driver allocates and which pins nothing.
        memlock: Its RLIMIT_MEMLOCK in bytes, or None for no limit, as with CAP_IPC_LOCK.
        pinned_pages: The pages that count against that limit.
    """

    def __init__(
        self, host: "BaseHost", name: str, pid: int, space: int = SUPERVISOR_SPACE, in_kernel: bool = False
    ) -> None:
        self.host = host
        self.name = name
        self.pid = pid
        host.process_counts[name] += 1
        self.instance = host.process_counts[name]
        self.space = space
        self.in_kernel = in_kernel
        self.memlock: int | None = host.memlock
        self.pinned_pages: int = 0
        self.resident_set: ResidentSet | None = None
        self.contexts: list[Closeable] = []  # verbs.contexts_of gives them with their type
        self.files: dict[Closeable, None] = {}  # what else closes with it, such as rdma_cm channels
        self.iovas = AddressSpace(0x7F00_0000_0000, 1 << 63)

    def __str__(self) -> str:
        return f"{self.name}[{self.pid}]"

    def __repr__(self) -> str:
        return f"<Process {self} on {self.host.name}>"

    def close(self) -> None:
        """Destroy all that it holds, as the kernel does when a process dies."""
        for file in reversed(list(self.files)):
            file.close()
        for context in self.contexts[::-1]:
            context.close()
