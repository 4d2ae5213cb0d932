"""A machine with its devices."""

import errno
import functools
import itertools
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, TypeAlias, TypeVar

from .._engine import SUPERVISOR_SPACE
from ..device import Device, DMAMapping, Identity, Port, Profile
from ..errors import Refusal, check_type, require_infiniband
from ..host import Buffer, KernelLog, Process, parse_memlock
from ..sim import Task
from ..trace.callsites import is_users
from ..verbs import Call, Context
from .switch import Link

if TYPE_CHECKING:
    from ..core.cm import ConnectionManager
    from ..core.mad import MadLayer
    from ..core.rdmacm import RdmaCM
    from ..core.sa import SAClient
    from ..host.pages import MemoryState, PageAllocator
    from .fabric import Fabric

T = TypeVar("T")
MemorySource: TypeAlias = "MemoryState | int | str | os.PathLike[str]"
_PLENTY = 1 << 44


def port_table(subject: object, hosts: "Iterable[Host]") -> str:
    from ..render.notebook import table

    rows = (
        (host.name, device.name, device.profile.name, port.number, port.state, port.lid)
        for host in hosts
        for device in host.devices
        for port in device.ports.values()
        if not device.engine.closed
    )
    return table(subject, rows, ("host", "device", "profile", "port", "state", "LID"))


class Host:
    """Made by Fabric.add_host. `device`, `port` and `link` are the first of each, and a cabled port comes first."""

    def __init__(
        self, fabric: "Fabric", name: str, memory: "MemorySource | None" = None, memlock: int | str | None = None
    ) -> None:
        self.fabric = fabric
        self.name = name
        self.log = KernelLog(fabric.scheduler, fabric.trace, name)
        self.devices: list[Device] = []
        self.process_counts: Counter[str] = Counter()  # by name
        self._pids = itertools.count(1)
        self.memlock = parse_memlock(memlock)  # what each new process gets
        self._page_allocator = None if memory is None else self._allocator(memory)
        self.process = self.add_process("python")

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"<Host {self.name}: {', '.join(f'{d.name} ({d.profile.name})' for d in self.devices) or 'no device'}>"

    def _repr_html_(self) -> str:
        return port_table(self, [self])

    @property
    def device(self) -> Device:
        return self.find_device(None)

    @property
    def port(self) -> Port:
        ports = self.device.ports
        return ports[1] if ports[1].link else next((port for port in ports.values() if port.link), ports[1])

    @property
    def link(self) -> Link:
        if (link := self.port.link) is None:
            raise Refusal("find a link", f"{self.port} has no cable", "call fabric.add_link", errno=errno.ENOLINK)
        return link

    @property
    def memory(self) -> "PageAllocator":
        """A host that was given no memory state has plenty, and keeps no account of it until this is read."""
        if self._page_allocator is None:
            self._page_allocator = self._allocator(_PLENTY)
        return self._page_allocator

    @property
    def page_allocator(self) -> "PageAllocator | None":
        """None while there is plenty and no fault watches allocations."""
        return self._page_allocator if self.fabric.hooks.before_allocation is None else self.memory

    def set_memory(self, memory: MemorySource) -> None:
        """Put the host in another state, as long uptime does. What was taken before stays on the old account."""
        self._page_allocator = self._allocator(memory)

    def _allocator(self, memory: MemorySource) -> "PageAllocator":
        from ..host.pages import MemoryState, PageAllocator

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

    # The kernel's management stack. Each part starts when it is first used.

    @functools.cached_property
    def mad(self) -> "MadLayer":
        from ..core.mad import MadLayer

        return MadLayer(self)

    @functools.cached_property
    def sa(self) -> "SAClient":
        from ..core.sa import SAClient

        require_infiniband(self.fabric.engine, "query the SA", "subnet administrator", "rdma_cm finds paths and groups")
        return SAClient(self)

    @functools.cached_property
    def cm(self) -> "ConnectionManager":
        from ..core.cm import ConnectionManager

        return ConnectionManager(self)

    @functools.cached_property
    def rdma_cm(self) -> "RdmaCM":
        from ..core.rdmacm import RdmaCM

        return RdmaCM(self)

    @property
    def address(self) -> str:
        """Its IP address, for rdma_cm."""
        return str(self.fabric.directory.address(self))

    def install(self, name: str, profile: Profile, identity: Identity | None = None) -> Device:
        """For the fabric: put in a device, with no cables."""
        device = Device(self.fabric.nodes, self, name, profile, identity)
        device.before_use = self.fabric.network.catch_up
        if ethernet := self.fabric.ethernet:
            ethernet.install(device)
        self.devices.append(device)
        return device

    def find_device(self, name: str | Device | None) -> Device:
        for device in self.devices:
            if name in (None, device, device.name):
                return device
        present = ", ".join(device.name for device in self.devices) or "no device"
        raise Refusal(f"find {name or 'a device'}", f"{self.name} has {present}", errno=errno.ENODEV)

    def add_process(
        self, name: str, *, pid: int | None = None, space: int = SUPERVISOR_SPACE, in_kernel: bool = False
    ) -> Process:
        """Another owner of contexts. Closing it is that process's death."""
        return Process(self, name, next(self._pids) if pid is None else pid, space, in_kernel)

    def own_process(self, what: str, process: Process | None) -> Process:
        """Check an argument. None is the host's default process."""
        if process is None:
            return self.process
        check_type(what, "process", process, Process)
        if process.host is not self:
            raise Refusal(what, f"{process} runs on {process.host}, not on {self}")
        return process

    def open(self, device: str | Device | None = None, *, process: Process | None = None) -> Context:
        self.fabric.engine.require_open("open a device")
        owner, found = self.own_process("open a device", process), self.find_device(device)
        context = Call("open_device", owner, found).make(
            self.fabric.hooks.calls, lambda: Context(found, owner, self.fabric.registry)
        )
        context.is_users |= is_users(sys._getframe(1).f_code.co_filename)
        return context

    def spawn(
        self, function: Callable[..., T], *args: object, name: str | None = None, daemon: bool = False
    ) -> Task[T]:
        """Like Fabric.spawn, for code on pyverbs or libibverbs: it finds this host's devices, and only those."""
        from ..inprocess import spawn

        name = name or getattr(function, "__name__", None) or "task"
        return spawn(self, functools.partial(function, *args), name, daemon)

    def run(self, function: Callable[..., T], *args: object) -> T:
        """spawn, and wait for the result. Other tasks run meanwhile."""
        return self.spawn(function, *args).join()

    def dma_map(self, buffer: Buffer, device: str | Device | None = None) -> DMAMapping:
        """Give a writable buffer a bus address, for the DMA MR, fast registration and FMRs."""
        return self.find_device(device).dma_map(buffer)
