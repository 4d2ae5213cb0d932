"""A host apart from its devices."""

import functools
import itertools
import os
from collections import Counter
from typing import TYPE_CHECKING, TypeAlias

from .._engine import SUPERVISOR_SPACE
from ..errors import Refusal, check_type
from .fabric import BaseFabric
from .kernel_log import KernelLog
from .pinning import parse_memlock
from .process import Process

if TYPE_CHECKING:
    from .pages import MemoryState, PageAllocator

MemorySource: TypeAlias = "MemoryState | int | str | os.PathLike[str]"
_PLENTY = 1 << 44


class BaseHost:
    """The memory, the processes and the kernel log of a Host."""

    def __init__(
        self, fabric: BaseFabric, name: str, memory: "MemorySource | None" = None, memlock: int | str | None = None
    ) -> None:
        self.fabric = fabric
        self.name = name
        self.log = KernelLog(fabric.scheduler, fabric.trace, name)
        self.process_counts: Counter[str] = Counter()  # by name
        self._pids = itertools.count(1)
        self.memlock = parse_memlock(memlock)  # what each new process gets
        self._page_allocator = None if memory is None else self._allocator(memory)
        self.process = self.add_process("python")

    def __str__(self) -> str:
        return self.name

    @property
    def memory(self) -> "PageAllocator":
        """Its page allocator. A host that was given no memory state has plenty, and counts none until this is read."""
        if self._page_allocator is None:
            self._page_allocator = self._allocator(_PLENTY)
        return self._page_allocator

    @property
    def page_allocator(self) -> "PageAllocator | None":
        """None while there is plenty and no fault watches allocations.

        :meta private:
        """
        return self._page_allocator if self.fabric.hooks.before_allocation is None else self.memory

    def set_memory(self, memory: MemorySource) -> None:
        """Replace the state of the host's memory, as long uptime would. `memory` is as for `Fabric.add_host`.

        Pages that were taken before are still counted against the old state.
        """
        self._page_allocator = self._allocator(memory)

    def _allocator(self, memory: MemorySource) -> "PageAllocator":
        from .pages import MemoryState, PageAllocator

        scheduler = self.fabric.scheduler
        state = MemoryState.of(memory)
        allocator = PageAllocator(state, log=self.log.write, sleep=scheduler.sleep, random=scheduler.random.random)
        allocator.before_allocation = self._before_taking_pages
        return allocator

    def _before_taking_pages(self, what: str, pages: int) -> None:
        if hook := self.fabric.hooks.before_allocation:
            hook("pages", self.kernel, what, pages)

    @functools.cached_property
    def kernel(self) -> Process:
        """The owner of kernel code's contexts: `host.open(process=host.kernel)`."""
        return self.add_process("kworker/0:0", pid=0, in_kernel=True)

    def add_process(
        self, name: str, *, pid: int | None = None, space: int = SUPERVISOR_SPACE, in_kernel: bool = False
    ) -> Process:
        """Add another owner of contexts, for `open(process=...)`. Closing it is that process's death."""
        return Process(self, name, next(self._pids) if pid is None else pid, space, in_kernel)

    def own_process(self, what: str, process: Process | None) -> Process:
        """Check an argument. None is the host's default process.

        :meta private:
        """
        if process is None:
            return self.process
        check_type(what, "process", process, Process)
        if process.host is not self:
            raise Refusal(what, f"{process} runs on {process.host}, not on {self}")
        return process
