"""Every feature at a size and at ten times that size, which may cost at most twelve times the time and memory.

Time is CPU time, of all the processes concerned. Memory is the growth of the peak, or for a command, the peak of its
largest process. The last column leaves out Python's garbage collector, whose full passes begin only in a large heap.
"""

import contextlib
import gc
import multiprocessing
import resource
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import NamedTuple

import in_process  # noqa: F401  (it loads the shim, which must come before pyverbs)
import wide_programs as live
import wide_python as api
import wide_pyverbs

import hca_emu as hca

MOST = 12
LEAST_MIB = 1  # smaller growth is the allocator's noise
WARM_UP_SIZE = 2


class Row(NamedTuple):
    name: str
    size: int
    work: Callable[[int], object]
    prepare: Callable[[int], object] | None = None  # writes its files, untimed


class Cost(NamedTuple):
    seconds: float
    mebibytes: float
    seconds_without_collector: float

    def __str__(self):
        return f"{self.seconds:.2f} s, {self.mebibytes:,.0f} MiB"


def python(name, size, work, prepare=None, **options):
    def on_new_fabric(size):
        with hca.Fabric(**options) as fabric:
            work(fabric, size)

    return Row(f"Python: {name}", size, on_new_fabric, prepare)


def pyverbs(name, size, work):
    def in_a_task(size):
        with hca.Fabric() as fabric:
            fabric.add_host().run(work, size)

    return Row(f"pyverbs: {name}", size, in_a_task), Row(f"live: {name}", size, partial(live.pyverbs, work))


def perftest(name, size, command, options=""):
    return Row(f"live: {name}", size, partial(live.perftest, command, options=options))


def command(name, size, words, prepare):
    return Row(f"command: {name}", size, lambda size: live.hca_emu(*words.format(size).split()), prepare)


ROWS = [
    python("RC messages", 20_000, api.messages),
    python("MiB in one message", 25, api.one_message),
    python("UD messages", 5000, api.datagrams),
    python("atomics", 5000, api.atomics),
    python("messages in event mode", 5000, api.events),
    python("SGEs in a message", 3, api.scatter_lists),
    python("messages with 1% loss", 5000, api.lossy_messages),
    python("messages, traced", 10_000, api.messages, trace=True),
    python("messages, traced to a file", 2000, api.messages, trace="trace.jsonl"),
    python("messages, captured", 2000, api.messages, pcap="capture.pcap"),
    python("QPs", 10_000, api.queue_pairs),
    python("QPs on an SRQ", 1000, api.queue_pairs_on_an_srq),
    python("MRs", 100_000, api.regions),
    python("MRs and CQs", 1000, api.regions_and_cqs),
    python("KiB in a small MR", 4, api.registrations),
    python("KiB in a large MR", (16 << 20) // 10, api.registrations),
    python("tasks", 1000, api.tasks),
    python("hosts", 1000, api.hosts),
    python("hosts, each opened", 1000, api.opened_hosts),
    python("hosts of a fat tree", 1000, api.fat_tree),
    python("hosts in a topology file", 1000, api.topology_file, live.write_topology),
    python("MAD round trips", 1000, api.round_trips),
    python("RMPP segments", 1000, api.rmpp_segments),
    python("path queries", 500, api.path_queries),
    python("CM connections", 1000, api.connections),
    python("hosts making a CM connection", 25, api.hosts_connecting),
    python("IPoIB pings", 500, api.pings),
    python("IPoIB pings, connected mode", 500, api.connected_pings),
    python("IPoIB hosts", 65, api.interfaces),
    *pyverbs("QPs", 1000, wide_pyverbs.queue_pairs),
    *pyverbs("MRs and CQs", 1000, wide_pyverbs.regions_and_cqs),
    *pyverbs("KiB in a large MR", 100 << 10, wide_pyverbs.registrations),  # these pages are really brought in
    Row("live: UD messages", 20_000, partial(live.pingpong, "ibv_ud_pingpong")),
    Row("live: messages to an SRQ", 100_000, partial(live.pingpong, "ibv_srq_pingpong")),
    perftest("atomics", 100_000, "ib_atomic_bw"),
    perftest("messages with 1% loss", 100_000, "ib_write_bw -u 8", "--loss 0.01"),
    perftest("messages, traced to a file", 5000, "ib_write_bw", "--trace trace.jsonl"),
    perftest("messages, captured", 10_000, "ib_write_bw", "--pcap capture.pcap"),
    Row("live: messages in event mode", 20_000, partial(live.pingpong, "ibv_rc_pingpong")),
    Row("live: CM connections", 30, live.connections),
    Row("live: processes", 8, live.processes),
    Row("live: hosts that ibnetdiscover finds", 1000, partial(live.on_fat_tree, "/usr/sbin/ibnetdiscover")),
    Row("command: hosts of a run", 1000, partial(live.on_fat_tree, "true")),
    command("dumps to diagnose", 100, "diagnose {}.log", live.write_log),
    command("messages in a timeline", 1000, "timeline {}.jsonl", live.write_trace),
]


def _usage():
    own, children = (resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(use.ru_utime + use.ru_stime for use in (own, children)), own.ru_maxrss / 1024, children.ru_maxrss / 1024


def _cost(number, size):
    row = ROWS[number]
    if row.name.startswith(("Python", "pyverbs")):
        row.work(WARM_UP_SIZE)
    marks = []  # the starts and ends of collections
    gc.callbacks.append(lambda *_: marks.append(time.process_time()))
    seconds_before, own_before, _ = _usage()
    row.work(size)
    seconds, own, children = _usage()
    seconds -= seconds_before
    collecting = sum(end - start for start, end in zip(marks[::2], marks[1::2], strict=False))
    return Cost(seconds, max(own - own_before, children, LEAST_MIB), seconds - collecting)


def _prepare(number, sizes):
    for size in sizes:
        ROWS[number].prepare(size)


def _apart(method, function, *arguments):
    """In a process of its own, since a peak never falls."""
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as child:
        return child.submit(function, *arguments).result()


def cost(row, size):
    method = "spawn" if row.name.startswith("pyverbs") else "fork"  # the shim does not serve a forked child
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        if row.prepare:
            _apart(method, _prepare, ROWS.index(row), (WARM_UP_SIZE, size))
        return _apart(method, _cost, ROWS.index(row), size)


def cells(row, rounds):
    pairs = [(cost(row, row.size), cost(row, 10 * row.size)) for _ in range(rounds)]
    small, large = (Cost(*map(statistics.median, zip(*costs, strict=True))) for costs in zip(*pairs, strict=True))
    ratios = (more / less for less, more in zip(small, large, strict=True))
    shown = (f"{ratio:.1f}{' (over)' * (ratio > MOST)}" for ratio in ratios)
    return [row.name, f"{row.size:,}", str(small), str(large), *shown]


HEADINGS = ["Work", "N", "At N", "At 10 N", "Time ratio", "Memory ratio", "Time ratio without the collector"]
ROUNDS = 1
