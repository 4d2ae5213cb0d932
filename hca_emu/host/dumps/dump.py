"""Finds the dumps in a log and reads what each says."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from ..pages import GFP, KernelRelease, OOMTask
from .meminfo import ZONE_LINE, MemInfo, read_mem_info
from .text import DATE, STAMP, LogError, flatten, strip_prefixes

MAX_DUMPS = 10_000
_MAX_NODES = 1024

_ANCHOR = re.compile(r"page allocation (?:failure[:.]|stalls for \d{1,9}ms,) order:|oom-killer: gfp_mask=|Mem-[Ii]nfo:")
_MODE = r"(?P<mode>0x[0-9a-f]{1,8}|0)\b ?(?:\((?P<names>[\w| ]{0,400})\))?"
_FAILURE = re.compile(rf"page allocation .{{1,30}}? order: ?(?P<order>\d{{1,2}})\b(?:, mode: ?{_MODE})?")
_OOM = re.compile(rf"oom-killer: gfp_mask={_MODE}(?:,(?: nodemask=[^ ]{{1,200}})? order=(?P<order>-?\d{{1,2}})\b)?")
_TASK_NAME = re.compile(r"([^ ]{1,32}?)(?::| invoked)$")
_RELEASE = re.compile(r"(?:Not tainted|Tainted:[A-Z -]{1,60}|Linux version) ?(\d\.\d{1,2}\.\d{1,3})")
_FRAME = re.compile(r"(\? )?(?<![\w.]):?(?:\w{1,40}:)?([a-zA-Z_]\w{0,79})[\w.]{0,40}\+(?:0x[0-9a-f]{1,8}/|\d{1,8}\})")
_ALLOCATOR_FRAME = re.compile(
    r"dump_|show_|warn_alloc|alloc_pages|free_pages|k[vz]?malloc|kmem_|slab|folio_alloc|oom_kill|^out_of_memory"
)
_CGROUP = re.compile(r"Memory cgroup out of memory|CONSTRAINT_MEMCG|mem_cgroup_out_of_memory|as a result of limit of")
_CGROUP_USE = re.compile(r"memory: usage (\d{1,18})kB, limit (\d{1,18})kB")
_VICTIM = re.compile(r"Kill(?:ed)? process (\d{1,9}),? (?:UID \d{1,10}, )?\(([^)]{1,32})\)")
_TASK_HEADING = re.compile(r"\[ ?pid ?\]((?: \w{1,20}){3,14}?) name")
# What a dump's wording says about a kernel that does not name itself. The newest sign comes first.
_SIGNS = (
    (r"mode:0x[0-9a-f]{0,6}[89]2[0-9a-f]\(GFP_ATOMIC|free_highatomic:", KernelRelease(6, 3)),
    (r"reserved_highatomic:|(?:mode:|mask=)0x[0-9a-f]{0,5}[cd][cd][0-9a-f]\b", KernelRelease(5, 10)),
    (r"\((?:__)?GFP_|Node \d+ active_anon|writepending:", KernelRelease(4, 9)),
    (r"\([UMEC]{0,3}H[CI]{0,2}\)|(?:mode:|mask=)0x2[0-9a-f]{6}\b", KernelRelease(4, 4)),
    (r"managed:|free_cma:|kB \([UEM]", KernelRelease(3, 13)),
    (r"failure: order|oom_score_adj", KernelRelease(3, 2)),
    (r"active_anon", KernelRelease(2, 6, 32)),
)


@dataclass(frozen=True)
class Dump:
    """What one dump of an allocation failure, a stall or an OOM kill says. What it does not say is None or empty.

    Attributes:
        kernel_is_named: Whether the log names the release. If not, `kernel` is inferred from the dump's wording.
        trace: The functions outside the allocator, innermost first.
        nodes: The NUMA nodes that the request was bound to.
        cgroup_kb: The memory cgroup's use and limit.
    """

    kind: Literal["failure", "stall", "oom", "mem-info"]
    time: str | None
    task: str | None
    order: int | None
    mode: int | None
    gfp: GFP | None
    unknown_flags: tuple[str, ...]
    kernel: KernelRelease
    kernel_is_named: bool
    trace: tuple[str, ...]
    nodes: frozenset[int] | None
    mem_info: MemInfo
    tasks: tuple[OOMTask, ...]
    victim: str | None
    in_cgroup: bool
    cgroup_kb: tuple[int, int] | None


def find_dumps(text: str) -> list[Dump]:
    flat = flatten(text)
    dumps: list[Dump] = []
    starts = list(_starts(flat))
    booted = _RELEASE.match(flat, flat.rfind("Linux version", 0, starts[0])) if starts else None
    for start, end in zip(starts, [*starts[1:], len(flat)], strict=False):
        dumps.append(_read_dump(flat[max(start - 200, 0) : start], flat[start:end], booted))
    return dumps


def _starts(flat: str) -> Iterator[int]:
    """A dump starts at its headline, or where that is missing, at its Mem-Info or its first zone."""
    first = _ANCHOR.search(flat)
    head = flat[: first.start()] if first else flat
    if "kB min:" in head and ZONE_LINE.search(head):
        yield 0
    found, awaits_mem_info = 0, False
    for anchor in _ANCHOR.finditer(flat):
        is_headline = not anchor[0].startswith("Mem")
        if is_headline or not awaits_mem_info:
            found += 1
            if found > MAX_DUMPS:
                raise LogError(f"the log is over the limit of {MAX_DUMPS} dumps; cut out the ones of interest")
            yield anchor.start()
        awaits_mem_info = is_headline


def _read_dump(before: str, body: str, booted: re.Match[str] | None) -> Dump:
    is_oom = body.startswith("oom-killer")
    end = body.find("Killed process" if is_oom else " RAM ", max(body.find("Mem-"), 0))
    body = strip_prefixes(body if end < 0 else body[: end + 400])
    headline = (_OOM if is_oom else _FAILURE).match(body)
    fields = headline.groupdict() if headline else {}
    preamble = body.partition("Mem-")[0]
    release = _RELEASE.search(preamble) or booted
    kernel = KernelRelease.parse(release[1]) if release else _infer_kernel(body)
    mode = int(fields["mode"], 16) if fields.get("mode") else None
    gfp = None if mode is None else GFP.decode(mode, kernel)
    names = (fields.get("names") or "").replace(" ", "")
    unknown = GFP.unknown_names(names) if mode and names else []
    # Names are safer than numbers, which vendors move. But an unknown GFP_X stands for several flags.
    if names and all(name.startswith(("__GFP_", "0X")) for name in unknown):
        gfp = GFP.from_names(names)
    mem_info = read_mem_info(body)
    task = _TASK_NAME.search(strip_prefixes(before)) if headline else None
    times = re.findall(STAMP, before[-90:]) or re.findall(DATE, before[-120:])
    victim, use = _VICTIM.search(body) if is_oom else None, _CGROUP_USE.search(body)
    frames = (name for unsure, name in _FRAME.findall(preamble[:20_000]) if not unsure)
    return Dump(
        kind="oom" if is_oom else "mem-info" if not headline else "stall" if "stalls" in headline[0] else "failure",
        time=times[-1].strip("[ ]") if times else None,
        task=task[1] if task else None,
        order=int(fields["order"]) if fields.get("order") else None,
        mode=mode,
        gfp=gfp,
        unknown_flags=tuple(unknown),
        kernel=kernel,
        kernel_is_named=release is not None,
        trace=tuple(name for name in frames if not _ALLOCATOR_FRAME.search(name)),
        nodes=_nodes(preamble, "nodemask")
        or (_nodes(preamble, "mems_allowed") if gfp and GFP.HARDWALL in gfp else None),
        mem_info=mem_info,
        tasks=tuple(_tasks(body, mem_info.page_size)),
        victim=f"{victim[2]}[{victim[1]}]" if victim else None,
        in_cgroup=is_oom and _CGROUP.search(body) is not None,
        cgroup_kb=(int(use[1]), int(use[2])) if use else None,
    )


def _infer_kernel(body: str) -> KernelRelease:
    return next((kernel for sign, kernel in _SIGNS if re.search(sign, body)), KernelRelease(2, 6, 22))


def _nodes(preamble: str, name: str) -> frozenset[int] | None:
    match = re.search(rf"{name}=(\d[\d,-]{{0,200}})", preamble)
    spans = re.findall(r"(\d{1,4})(?:-(\d{1,4}))?", match[1]) if match else []
    nodes = (range(int(first), min(int(last or first), _MAX_NODES) + 1) for first, last in spans)
    return frozenset().union(*nodes) or None


def _tasks(body: str, page_size: int) -> Iterator[OOMTask]:
    heading = _TASK_HEADING.search(body)
    if not heading:
        return
    columns = heading[1].split()
    name = r"[^\[]{1,15}?(?= \[| Out of memory| oom-kill| Memory cgroup|$)|[^ ]{1,15}"
    row = re.compile(rf"\[ ?(\d{{1,9}})\]((?: -?\d{{1,15}}){{{len(columns)}}}) ({name})")
    for pid, numbers, task in row.findall(body, heading.end()):
        values = dict(zip(columns, map(int, numbers.split()), strict=True))
        tables = values.get("pgtables_bytes", 0) // page_size + values.get("nr_ptes", 0) + values.get("nr_pmds", 0)
        rest = (values.get(column, 0) for column in ("swapents", "oom_score_adj", "uid", "total_vm"))
        yield OOMTask(int(pid), task, max(values.get("rss", 0), 0), max(tables, 0), *rest)
