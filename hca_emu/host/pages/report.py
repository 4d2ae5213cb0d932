"""What the kernel logs when an allocation fails or the OOM killer runs, in the wording of the host's release.

Counters that the model does not keep are left out, and the call trace has names only.
"""

from collections.abc import Iterator
from typing import NamedTuple

from .gfp import GFP
from .kernel import KernelRelease
from .oom import OOMTask
from .state import MemoryState, Zone


class Caller(NamedTuple):
    """Who asks for pages: for the log, the refusal and the choice of node."""

    name: str = "kworker/0:0"
    pid: int = 0
    trace: tuple[str, ...] = ()  # function names, innermost first
    what: str = ""  # completes "cannot ..."
    node: int = 0


def failure_report(state: MemoryState, order: int, gfp: GFP, caller: Caller) -> Iterator[str]:
    kernel = state.kernel
    stop = ":" if kernel >= (3, 0) else "."
    yield f"{caller.name}: page allocation failure{stop} order:{order}, mode:{_mode(gfp, kernel)}"
    yield from _stack(kernel, caller, "__alloc_pages")
    yield from mem_info(state)


def oom_report(state: MemoryState, order: int, gfp: GFP, caller: Caller, victim: OOMTask | None) -> Iterator[str]:
    kernel, kb = state.kernel, state.page_size // 1024
    yield f"{caller.name} invoked oom-killer: gfp_mask={_mode(gfp, kernel)}, order={order}, oom_score_adj=0"
    yield from _stack(kernel, caller, "out_of_memory")
    yield from mem_info(state)
    column, scale = ("pgtables_bytes", state.page_size) if kernel >= (4, 15) else ("nr_ptes", 1)
    yield f"[ pid ]   uid  tgid total_vm      rss {column} swapents oom_score_adj name"
    for task in state.tasks:
        yield (
            f"[{task.pid:5}] {task.uid:5} {task.pid:5} {task.total_vm:8} {task.rss:8} "
            f"{task.page_tables * scale:{len(column)}} {task.swapped:8} {task.oom_score_adj:13} {task.name}"
        )
    if victim is None:
        yield "Out of memory and no killable processes..."
        return
    who = f"process {victim.pid} ({victim.name})"
    killed = f"Killed {who} total-vm:{victim.total_vm * kb}kB, anon-rss:{victim.rss * kb}kB, file-rss:0kB"
    if kernel >= (5, 1):
        yield f"Out of memory: {killed}"
    else:
        total = max(state.present + state.swap, 1)
        score = max(victim.badness(total, kernel), 0) * 1000 // total
        yield f"Out of memory: Kill {who} score {score} or sacrifice child"
        yield killed


def mem_info(state: MemoryState) -> Iterator[str]:
    kernel, kb = state.kernel, state.page_size // 1024
    split_lru = kernel >= (2, 6, 28)
    cache_name = "inactive_file" if split_lru else "inactive"
    cache = sum(zone.cache for zone in state.zones)
    yield "Mem-Info:" if split_lru else "Mem-info:"
    yield f"{cache_name}:{cache} free:{state.free}"
    for zone in state.zones:
        fields = {"free": zone.free, "boost": zone.boost, "min": zone.min, "low": zone.low, "high": zone.high}
        fields |= {"reserved_highatomic": zone.highatomic, cache_name: zone.cache}
        fields |= {"present": zone.present, "free_cma": zone.free_cma}
        shown = (name for name in fields if fields[name] or kernel >= _PRINTED_SINCE.get(name, (0, 0)))
        yield " ".join([str(zone), *(f"{name}:{fields[name] * kb}kB" for name in shown)])
        yield f"lowmem_reserve[]: {' '.join(map(str, zone.lowmem_reserve))}"
    for zone in state.zones:
        lists = (
            f"{count}*{kb << order}kB {_types(zone, order, kernel)}" for order, count in enumerate(zone.free_blocks)
        )
        yield f"{zone}: {''.join(lists)}= {zone.listed * kb}kB"
    yield f"{cache} total pagecache pages"
    yield f"Total swap = {state.swap * kb}kB"
    yield f"{state.present} pages {'RAM' if split_lru else 'of RAM'}"


_PRINTED_SINCE = {"free_cma": (3, 7), "reserved_highatomic": (5, 5), "boost": (5, 16)}


def _types(zone: Zone, order: int, kernel: KernelRelease) -> str:
    return f"({zone.types(order) or 'U'}) " if zone.free_blocks[order] and kernel >= (3, 8) else ""


def _mode(gfp: GFP, kernel: KernelRelease) -> str:
    return f"{gfp.encode(kernel):#x}" + (f"({gfp})" if kernel >= (4, 6) else "")


def _stack(kernel: KernelRelease, caller: Caller, innermost: str) -> Iterator[str]:
    task = f"CPU: 0 PID: {caller.pid} Comm:" if kernel >= (3, 10) else f"Pid: {caller.pid}, comm:"
    yield f"{task} {caller.name} Not tainted {'.'.join(map(str, kernel))} #1"
    yield "Call Trace:"
    for function in (innermost, *caller.trace):
        yield f" {function}"
