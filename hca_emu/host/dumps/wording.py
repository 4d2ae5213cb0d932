"""A diagnosis as text."""

import textwrap
from collections.abc import Iterator
from typing import TYPE_CHECKING

from .dump import Dump

if TYPE_CHECKING:
    from .diagnosis import Diagnosis, ZoneDiagnosis

_KINDS = {
    "failure": "page allocation failure",
    "stall": "page allocation stall",
    "oom": "OOM killer",
    "mem-info": "Mem-Info",
}


def describe(diagnosis: "Diagnosis") -> Iterator[str]:
    dump = diagnosis.dump
    yield _KINDS[dump.kind] + (f" in {dump.task}" if dump.task else "") + (f" at {dump.time}" if dump.time else "")
    if dump.mode is not None:
        yield _row("Request", _request(dump))
    if dump.trace:
        yield _row("From", " < ".join(dump.trace[:5]))
    if diagnosis.zones:
        yield _row("Kernel", _kernel(dump))
    yield _row("Verdict", f"{diagnosis.verdict}. {diagnosis.summary}")
    for zone in diagnosis.zones:
        yield ""
        yield from _zone(zone)
    if diagnosis.zones and (diagnosis.notes or diagnosis.fix):
        yield ""
    for note in diagnosis.notes:
        yield _row("Note", note)
    if diagnosis.fix:
        yield _row("Fix", f"{diagnosis.fix}.")


def _row(label: str, text: str) -> str:
    return _wrap(text, f"  {label + ':':9}", 11)


def _wrap(text: str, first: str, indent: int) -> str:
    return textwrap.fill(text, 110, initial_indent=first, subsequent_indent=" " * indent, break_on_hyphens=False)


def _request(dump: Dump) -> str:
    size = ""
    if dump.order is not None and dump.order >= 0:
        size = f"order {dump.order} ({(dump.mem_info.page_size << dump.order) // 1024} KiB), "
    return f"{size}mode {dump.mode:#x}" + (f" ({dump.gfp})" if dump.mode else "")


def _kernel(dump: Dump) -> str:
    kernel = dump.kernel
    name = str(kernel) if dump.kernel_is_named else f"not named; by its wording, about {kernel}"
    if not dump.order:
        return name
    if kernel.has_highatomic:
        return f"{name}, which wants one free block of a usable migrate type"
    return f"{name}, which checks a halved watermark at each order"


def _zone(diagnosis: "ZoneDiagnosis") -> Iterator[str]:
    zone, counted, listed = diagnosis.zone, diagnosis.by_counter, diagnosis.by_lists
    yield _wrap(f"{zone} {'refuses' if diagnosis.refused else 'passes'}: {diagnosis.deciding.reason}.", "  ", 4)
    yield f"    {'pages':22}{'by counter':>12}{'by lists':>12}{'must exceed':>13}"
    yield f"    {'free':22}{zone.free:12}{zone.listed:12}"
    for step, check in enumerate(counted.checks + listed.checks[len(counted.checks) :]):
        label = f"in order {check.from_order} and up" if step else "usable"
        cells = (str(reading.checks[step].pages) if step < len(reading.checks) else "" for reading in (counted, listed))
        yield f"    {label:22}{''.join(f'{cell:>12}' for cell in cells)}{check.threshold:13}"
    if counted.passes != listed.passes:
        yield "    The counter and the lists, printed moments apart, fall on either side of the threshold."
