"""Applies the watermark rule to a dump."""

import enum
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from ..pages import GFP, MemoryState, Reclaim, Zone, ZoneVerdict
from ..pages.allocator import remedy, retry_limit
from ..pages.oom import rank_victims
from ..pages.state import ZONE_NAMES, highest_zone, zonelist
from ..pages.watermark import Rights, judge
from .dump import Dump, find_dumps
from .text import LogError
from .wording import describe

JSON_FORMAT = 1


class Verdict(enum.StrEnum):
    """Whether a dump's numbers show why the request was refused, do not show it, or are incomplete."""

    REFUSED = "refused"
    UNEXPLAINED = "unexplained"
    INCOMPLETE = "incomplete"


@dataclass(frozen=True)
class ZoneDiagnosis:
    """The verdicts on one zone. Its free counter and its lists are printed at different moments, so each is judged."""

    by_counter: ZoneVerdict
    by_lists: ZoneVerdict
    below_low: bool

    @property
    def zone(self) -> Zone:
        """The zone, as the dump shows it."""
        return self.by_counter.zone

    @property
    def deciding(self) -> ZoneVerdict:
        """The verdict by the counter, unless only the lists refuse the request."""
        return self.by_lists if self.by_counter.passes and not self.by_lists.passes else self.by_counter

    @property
    def refused(self) -> bool:
        """Whether the zone refuses the request."""
        return not self.deciding.passes

    def to_json(self) -> dict[str, Any]:
        """Return the zone's entry in `Diagnosis.to_json`."""
        zone, deciding = self.zone, self.deciding
        return {
            "node": zone.node,
            "zone": zone.name,
            "refused": self.refused,
            "cause": deciding.cause,
            "reason": deciding.reason,
            "free": zone.free,
            "listed": zone.listed,
            "min": zone.min,
            "low": zone.low,
            "watermark": deciding.watermark,
            "lowmem_reserve": deciding.reserve,
            "free_blocks": list(zone.free_blocks),
            "large_enough_blocks": deciding.blocks,
            "checks": [check._asdict() for check in self.by_counter.checks],
            "checks_by_lists": [check._asdict() for check in self.by_lists.checks],
        }


@dataclass(frozen=True)
class Diagnosis:
    """The explanation of one dump. `str()` gives the report that `hca-emu diagnose` prints."""

    dump: Dump
    verdict: Verdict
    summary: str
    zones: tuple[ZoneDiagnosis, ...] = ()
    notes: tuple[str, ...] = ()
    fix: str | None = None

    @property
    def order(self) -> int | None:
        """The order of the request, or None if the dump does not give it."""
        return self.dump.order

    def __str__(self) -> str:
        return "\n".join(describe(self))

    def to_json(self) -> dict[str, Any]:
        """Return the diagnosis as a dict that `json.dumps` accepts."""
        dump = self.dump
        return {
            "format": JSON_FORMAT,
            "order": dump.order,
            "verdict": self.verdict.value,
            "summary": self.summary,
            "kind": dump.kind,
            "time": dump.time,
            "task": dump.task,
            "mode": None if dump.mode is None else hex(dump.mode),
            "flags": str(dump.gfp) if dump.mode else None,
            "kernel": str(dump.kernel),
            "kernel_inferred": not dump.kernel_is_named,
            "page_size": dump.mem_info.page_size,
            "trace": list(dump.trace),
            "victim": dump.victim,
            "zones": [zone.to_json() for zone in self.zones],
            "notes": list(self.notes),
            "fix": self.fix,
        }


def diagnose(text: str) -> list[Diagnosis]:
    """Explain each allocation failure and OOM dump in the text of a kernel log."""
    return [_diagnose(dump) for dump in find_dumps(text)]


def memory_state(text: str, index: int | None = None) -> MemoryState:
    """The memory of the host that printed the text's first whole Mem-Info, or the dump with that index."""
    dumps = find_dumps(text)
    if index is not None:
        if not -len(dumps) <= index < len(dumps):
            raise LogError(f"the log has {len(dumps)} dumps, so none has the index {index}")
        dumps = [dumps[index]]
    for dump in dumps:
        info = dump.mem_info
        if info.zones and not info.gaps:
            # A dump is printed after reclaim has failed: once for a failed allocation, for good before an OOM kill.
            reclaim = Reclaim(pages=0, blocks=0) if dump.kind == "oom" and dump.mode else Reclaim(futile_rounds=1)
            return MemoryState(info.zones, dump.kernel, reclaim, dump.tasks, info.swap, info.page_size)
    found = "is cut short before the end of its zones' free lists" if dumps else "has no Mem-Info dump"
    raise LogError(f"the log {found}, so it does not give a host's memory; `hca-emu diagnose` shows what it holds")


def _diagnose(dump: Dump) -> Diagnosis:
    if dump.in_cgroup:
        use = ": it used {} kB of {} kB".format(*dump.cgroup_kb) if dump.cgroup_kb else ""
        summary = f"A memory cgroup reached its limit{use}. The host's zones played no part."
        return Diagnosis(dump, Verdict.REFUSED, summary, (), tuple(_oom_notes(dump)), "raise the cgroup's memory limit")
    if dump.order is None and dump.kind != "oom":
        return Diagnosis(dump, Verdict.INCOMPLETE, "The line that gives the request's order and mode is missing.")
    if dump.gfp is None:
        return Diagnosis(dump, Verdict.INCOMPLETE, "The dump is cut short before the request's mode.")
    order = max(dump.order or 0, 0)
    gfp = GFP.HIGHUSER_MOVABLE if _is_page_fault(dump) else dump.gfp
    zones = tuple(_judge_zones(dump, order, gfp))
    notes = list(_oom_notes(dump))
    if dump.unknown_flags:
        notes.append(f"The mode has flags that are not known: {', '.join(dump.unknown_flags)}. It is judged as {gfp}.")
    limit = retry_limit(order, gfp)
    if gaps := list(_gaps(dump, gfp)):
        notes += [f"From the mode alone: {limit}."] if limit else []
        return Diagnosis(dump, Verdict.INCOMPLETE, f"The dump is cut short: {'; '.join(gaps)}.", zones, tuple(notes))
    passing = [zone for zone in zones if not zone.refused]
    if GFP.THISNODE in gfp and (short := {zone.zone.node for zone in zones} - {zone.zone.node for zone in passing}):
        passing = []
        notes.append(f"__GFP_THISNODE binds it to a node that the dump does not name; node {min(short)} refuses it.")
    if passing:
        notes += _passing_notes(dump, order, passing)
        summary = f"The dump does not explain the failure: {passing[0].zone} could have served the request."
        return Diagnosis(dump, Verdict.UNEXPLAINED, summary, zones, tuple(notes))
    if blocks := sum(zone.deciding.blocks for zone in zones) if order else 0:
        notes.append(f"Free blocks that were large enough, and refused all the same: {blocks}.")
    summary = "Every zone that the request could use refuses it" + (f", and {limit}." if limit else ".")
    return Diagnosis(
        dump, Verdict.REFUSED, summary, zones, tuple(notes), remedy(order, gfp, (zone.deciding for zone in zones))
    )


def _is_page_fault(dump: Dump) -> bool:
    return dump.kind == "oom" and dump.mode == 0


def _judge_zones(dump: Dump, order: int, gfp: GFP) -> Iterator[ZoneDiagnosis]:
    zones, kernel = dump.mem_info.zones, dump.kernel
    rights, first_try = Rights.of(gfp, kernel), Rights.of(gfp, kernel, slow_path=False)
    for index, reserve in zonelist(zones, gfp):
        zone = zones[index]
        if zone.free_blocks and (dump.nodes is None or zone.node in dump.nodes):
            yield ZoneDiagnosis(
                judge(zone, order, zone.min, reserve, rights, kernel),
                judge(replace(zone, drift=0), order, zone.min, reserve, rights, kernel),
                not judge(zone, order, zone.low, reserve, first_try, kernel).passes,
            )


def _gaps(dump: Dump, gfp: GFP) -> Iterator[str]:
    info, highest = dump.mem_info, highest_zone(gfp)
    gaps = {key: what for key, what in info.gaps.items() if not info.zones or ZONE_NAMES.index(key[1]) <= highest}
    for (node, name), what in gaps.items():
        yield f"Node {node} {name} lacks {what}"
    if gaps:
        return
    if not any(zone.free_blocks and (dump.nodes is None or zone.node in dump.nodes) for zone in info.zones):
        yield "it has no Mem-Info for the zones that the request could use"
    for top in {zone.node: zone for zone in sorted(info.zones, key=lambda zone: zone.rank)}.values():
        # From 6.1 on the kernel leaves out zones that the request cannot use, such as a HighMem above DMA.
        if top.reserves and top.rank < min(highest, 2) and (dump.kernel < (6, 1) or top.name == "DMA32"):
            yield f"the lowmem_reserve of {top} speaks of a higher zone, which is not shown"


def _passing_notes(dump: Dump, order: int, passing: list[ZoneDiagnosis]) -> Iterator[str]:
    if dump.order == -1:
        yield "Order -1 means that the OOM killer was started by hand, through SysRq."
    elif all(zone.below_low for zone in passing):
        margin = max(min(check.margin for check in zone.by_counter.checks + zone.by_lists.checks) for zone in passing)
        yield (
            f"It passes by only {margin} pages, and every zone is under its low watermark. Mem-Info is printed after "
            "the failure, while other CPUs run: this host was hovering at the threshold."
        )
    elif not _is_page_fault(dump):
        yield "Memory may have been freed before Mem-Info was printed, or a cpuset or memory policy may have bound it."
    for zone in (zone.zone for zone in passing):
        if dump.kernel.has_highatomic and not zone.highatomic and "H" in "".join(zone.block_types):
            yield f"{zone} has a reserve for atomic requests (H) of a size not printed, which counts against others."
        elif order and not zone.block_types and dump.kernel.has_highatomic:
            yield f"The migrate types of the blocks in {zone} are not shown, and may have ruled them out."


def _oom_notes(dump: Dump) -> Iterator[str]:
    if _is_page_fault(dump):
        yield (
            "gfp_mask=0x0 with order=0 is no request: a page fault handler returned VM_FAULT_OOM. With memory free, "
            "look at the mapping that faulted, such as a device's doorbell page. The zones are judged for a user page."
        )
    if dump.victim:
        yield f"The OOM killer chose {dump.victim}."
    total = sum(zone.present for zone in dump.mem_info.zones) + dump.mem_info.swap
    if total and (ranked := rank_victims(dump.tasks, total, dump.kernel)):
        names = ", ".join(f"{task.name}[{task.pid}] ({task.rss} resident pages)" for task in ranked[:3])
        yield f"Of {len(ranked)} tasks that it may kill, the first in line are {names}."
