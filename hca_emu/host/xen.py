"""A paravirtual Xen dom0, whose processes may be unable to reach a card's doorbell page.

Opening a device maps one page of its PCI BAR into the process. If Xen has no translation for that frame, the page table
entry is silently left as 0x200, which the fault handler takes for an unused swap slot. It answers VM_FAULT_OOM, the OOM
killer runs, and the store is tried again. The kernel's own mapping of the BAR needs no translation.
"""

from .base import BaseHost
from .calls import Call
from .pages import Caller
from .process import Process

_FOUR_GIB, _P2M_LIMIT = 1 << 32, 512 << 30
_IDENTITY_SINCE = (3, 16)
_DEAD_ENTRY = 0x200
_KILL_SECONDS = 0.001
_FAULT_PATH = ("pagefault_out_of_memory", "mm_fault_error", "__do_page_fault", "do_page_fault", "page_fault")


class XenDom0:
    """Makes `host` a dom0 whose cards have their BARs at the physical address `bar`.

    With `identity_above_ram`, frames beyond the memory map stand for themselves. By default that is so from Linux 3.16.
    """

    def __init__(self, host: BaseHost, bar: int, *, identity_above_ram: bool | None = None) -> None:
        state = host.memory.state
        if identity_above_ram is None:
            identity_above_ram = state.kernel >= _IDENTITY_SINCE
        map_end = min(max(state.present * state.page_size, _FOUR_GIB), _P2M_LIMIT)
        self.translates_bar = identity_above_ram or bar < map_end
        self.faults = 0
        self._host, self._bar = host, bar
        self._unmapped: set[object] = set()  # contexts
        if not self.translates_bar:
            host.fabric.hooks.calls.append(self._see)

    def _see(self, call: Call) -> None:
        if call.process.host is not self._host or call.process.in_kernel:
            return
        if call.name == "open_device":
            call.on_end.append(lambda ended: None if ended.error else self._unmapped.add(ended.result))
            return
        context = getattr(call.target, "context", call.target)
        if context not in self._unmapped:
            return
        if call.name == "close_device":
            self._unmap(context, call.process)
        elif call.name in ("post_send", "req_notify_cq") or (
            "recv" in call.name and not context.device.profile.mem_free
        ):
            while not context.closed:
                self._fault(call.process)

    def _fault(self, process: Process) -> None:
        self.faults += 1
        self._host.fabric.trace.note(
            f"{process.name} rings its doorbell and faults: Xen cannot translate the BAR at {self._bar:#x}",
            self._host,
        )
        victim = self._host.memory.out_of_memory(caller=Caller(process.name, process.pid, _FAULT_PATH))
        if victim is None or victim.pid == process.pid:
            process.close()
        self._host.fabric.sleep(_KILL_SECONDS)

    def _unmap(self, context: object, process: Process) -> None:
        self._unmapped.remove(context)
        self._host.log.write(f"swap_free: Unused swap offset entry {1:08x}")
        self._host.log.write(f"BUG: Bad page map in process {process.name}  pte:{_DEAD_ENTRY:08x}")
