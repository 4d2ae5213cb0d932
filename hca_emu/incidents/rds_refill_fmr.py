"""OFED 1.3 under rds-stress: one developer's host crashes, and another's shows two other symptoms instead."""

from collections.abc import Iterator
from ipaddress import IPv4Address
from typing import Any

from .. import Fabric, Host, Oops, Queue, WCStatus
from ..errors.causes import counted
from ..host.pages import MemoryState
from ..ulp import rds
from ..ulp.channel import describe
from .incident import Incident, Knob, Outcome, kernel_logs

_START_SKEW = 0.002  # the two sides' clocks never quite agree
_CONNECTX_MEMORY = 128 << 20


def _fill_cache(host: Host) -> None:
    """Other work, which keeps free memory at the watermark."""
    writer = host.memory.add_consumer("pdflush", appetite=8)
    while True:
        writer.snatch()
        host.fabric.sleep(_START_SKEW / 2)


class _StressRun:
    """rds-stress between two hosts. When one side dies, the other is stopped."""

    def __init__(self, hosts: list[Host], load: dict[str, Any], **module: Any) -> None:
        self.hosts = hosts
        self.sides = [
            rds.Stress(rds.Transport(host, **module), IPv4Address(other.address), **load)
            for host, other in zip(hosts, hosts[::-1], strict=True)
        ]
        self.error: Exception | None = None
        self.victim = hosts[0]
        fabric = hosts[0].fabric
        self._ended: Queue[None] = fabric.queue("the ends of rds-stress")
        tasks = [fabric.spawn(self._run, side, index * _START_SKEW) for index, side in enumerate(self.sides)]
        for _ in tasks:
            if self.error is None:
                self._ended.get()
        for task, side in zip(tasks, self.sides, strict=True):
            task.cancel()
            task.join()
            side.transport.close()

    def _run(self, side: rds.Stress, start_delay: float) -> None:
        try:
            side.run(start_delay)
        except (Oops, rds.BogusHeader, TimeoutError) as error:
            if self.error is None:
                self.error, self.victim = error, side.transport.host
        self._ended.put(None)

    @property
    def failed(self) -> bool:
        return self.error is not None or any(side.transport.fragments.shortfalls for side in self.sides)

    def logs(self) -> dict[str, str]:
        output = {f"rds-stress on {self.victim}": str(self.error)} if isinstance(self.error, rds.BogusHeader) else {}
        return kernel_logs(*self.hosts) | output

    def story(self) -> Iterator[str]:
        pair, error = " and ".join(map(str, self.hosts)), self.error
        for side in self.sides:
            transport = side.transport
            if count := transport.fragments.shortfalls:
                yield (
                    f"{transport.host} refilled its receive ring in the interrupt, and {count} times found the atomic "
                    "reserve used up by unread messages. The ring was shorter for a while, which lost nothing."
                )
            if side.unlent:
                yield f"{transport.host} was cleanly refused an FMR {side.unlent} times, and sent plain requests."
        if discarded := sum(side.transport.discarded for side in self.sides):
            causes = [cause for side in self.sides for cause in side.transport.resets]
            first = min(causes, key=lambda cause: getattr(cause, "status", None) is not WCStatus.REM_ACCESS_ERR)
            yield (
                f"The connection between {pair} broke: {describe(first)}. After reconnecting, RDS resent what was "
                f"unacknowledged, except the {counted('message', discarded)} that carried an RDMA."
            )
        if isinstance(error, Oops):
            yield (
                f"{self.victim} crashed. Its MTT table was full, but mthca_fmr_alloc lost the error "
                f"and returned an FMR, so {error}."
            )
        elif isinstance(error, rds.BogusHeader):
            yield f"So rds-stress on {self.victim} got message {error.got.seq} where it expected {error.expected.seq}."
        else:
            yield f"rds-stress on {self.victim} stalled for want of those." if error else f"{pair} finished the run."


def _scenario(
    tasks: int,
    depth: int,
    rdma_size: int,
    num_mtt: int,
    fmr_pool_size: int,
    tavor: bool,
    fmr_fix: bool,
    min_free_kbytes: int,
    refill_worker: bool,
    fence: bool,
) -> Outcome:
    load = {"tasks": tasks, "depth": depth, "requests": 4 * depth, "rdma_size": rdma_size, "fence": fence}
    with Fabric() as fabric:
        card: dict[str, Any] = {
            "profile": "mthca-tavor" if tavor else "mthca-sinai",
            "fmr_alloc_loses_errors": not fmr_fix,
        }
        first = [fabric.add_host(name, num_mtt=num_mtt, **card) for name in ("small-mtt-a", "small-mtt-b")]
        memory = MemoryState.fresh(_CONNECTX_MEMORY, kernel="2.6.16", min_free_kbytes=min_free_kbytes, cache=0.5)
        second = [fabric.add_host("default-mtt", **card), fabric.add_host("connectx", profile="mlx4", memory=memory)]
        runs = [_StressRun(first, load, fmr_pool_size=fmr_pool_size, refills_in_worker=refill_worker)]
        fabric.spawn(_fill_cache, second[1], daemon=True)
        runs.append(_StressRun(second, load, fmr_pool_size=fmr_pool_size, refills_in_worker=refill_worker))
        story = [step for run in runs for step in run.story()]
        return Outcome(runs[0].logs() | runs[1].logs(), any(run.failed for run in runs), story)


RDS_REFILL_FMR = Incident(
    name="rds-refill-fmr",
    summary="Under rds-stress, one pair of hosts crashes in an FMR map; another fails a refill and loses a message",
    knobs={
        "tasks": Knob(8, "tasks on each side (-t); the work grows with the square of this", (1, 64)),
        "depth": Knob(4, "requests outstanding between two tasks (-d)", (1, 16)),
        "rdma_size": Knob(65536, "bytes of RDMA for each request (-D), or 0 for none", (0, 1 << 20)),
        "num_mtt": Knob(
            2048, "MTT segments of the pair that crashes; the other has the default, 1048576", (256, 1 << 24)
        ),
        "fmr_pool_size": Knob(32768, "the most FMRs that RDS allocates", (1, 1 << 20)),
        "tavor": Knob(False, "whether the mthca cards keep their tables on board"),
        "fmr_fix": Knob(False, "whether mthca_fmr_alloc returns its errors"),
        "min_free_kbytes": Knob(1024, "on the ConnectX host, which has 128 MiB; interrupts may use 5/8", (128, 16384)),
        "refill_worker": Knob(False, "whether a worker refills the receive ring, instead of the interrupt"),
        "fence": Knob(False, "whether rds-stress has the message after a READ wait for it"),
    },
    fixes={"fmr_fix": True, "refill_worker": True, "fence": True},
    scenario=_scenario,
    established=(
        "One developer's MT25204 crashed in mthca_arbel_map_phys with -d4 -t64 -D64k. Another could not repeat it.",
        "The second saw an atomic page refused in rds_ib_recv_refill on a ConnectX, and message 15 where 14 was due.",
        "The report links none of the three, and has no oops text or Mem-Info.",
    ),
    inferred=(
        "The crash fits a bug in mthca_fmr_alloc, fixed days later, which needs a full MTT table. "
        "Here the table, the load and the ConnectX host's memory are all scaled down.",
        "The index matched, so exactly one ack was lost, and ack 14 is the first that can carry an RDMA.",
        "Why the connection broke is a hypothesis: a message overtook its READ and had the buffer unmapped under it. "
        "rds-stress began to fence its READs for that reason in January 2008.",
    ),
)
