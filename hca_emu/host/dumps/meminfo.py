"""Reads the zones out of a Mem-Info block, and notes what is missing."""

import re
from dataclasses import dataclass

from ..pages import Zone
from ..pages.state import ORDERS, ZONE_NAMES

_MAX_ZONES = 4096
_ZONE = rf"(?:Node (?P<node>\d{{1,4}}) )?\b(?P<name>{'|'.join(ZONE_NAMES)})"
ZONE_LINE = re.compile(rf"{_ZONE} free: ?\d{{1,15}}kB")
_LIST_START = re.compile(rf"{_ZONE}: (?=\d{{1,15}}\*\d{{1,9}}kB)")
_FIELD = re.compile(r"\b([a-z_]{1,24}): ?(\d{1,15})[kK]B")
_RESERVE = re.compile(r"(?:lowmem_reserve|protections)\[\]:((?: \d{1,15}(?![^ ])){2,6})")
_BLOCKS = re.compile(r"\b(\d{1,15})\*(\d{1,9})kB(?: \(([A-Z]{1,7})\))?(?: (?:= )?(\d{1,15})kB)?")
_SWAP = re.compile(r"Total swap = (\d{1,15})kB")
_PAGE_KB = (4, 8, 16, 32, 64, 256)

_Key = tuple[int, str]


@dataclass(frozen=True)
class MemInfo:
    zones: tuple[Zone, ...]  # those whose watermarks are known
    gaps: dict[_Key, str]  # by node and zone name, what the text lacks
    page_size: int
    swap: int


def read_mem_info(body: str) -> MemInfo:
    lines = _sections(ZONE_LINE, body)
    lists = {key: _free_list(section) for key, section in _sections(_LIST_START, body).items()}
    page_kb = next((found[0] for found in lists.values() if found), 4)
    reserves = {key: match[1].split() for key, line in lines.items() if (match := _RESERVE.search(line))}
    width = min(map(len, reserves.values()), default=0)  # a number after the last may belong to the next line
    gaps = {key: "its watermarks" for key in lists if key not in lines}
    zones = []
    for key, line in lines.items():
        fields = {name: int(kb) // page_kb for name, kb in reversed(_FIELD.findall(line.partition("[]:")[0]))}
        if not {"free", "min", "low", "high"} <= fields.keys() or key not in reserves:
            gaps[key] = "its watermarks or lowmem_reserve"
            continue
        _, counts, types = lists.get(key) or (0, (), ())
        if not counts:
            gaps[key] = "its free lists"
        zone = Zone(
            name=key[1],
            node=key[0],
            free_blocks=counts,
            block_types=types if any(types) else (),
            drift=fields["free"] - sum(count << order for order, count in enumerate(counts)),
            min=fields["min"],
            low=fields["low"],
            high=fields["high"],
            lowmem_reserve=tuple(map(int, reserves[key][:width])),
            present=fields.get("managed", fields.get("present", 0)),
            cache=sum(fields.get(name, 0) for name in ("active_file", "inactive_file", "inactive")),
            highatomic=fields.get("free_highatomic", fields.get("reserved_highatomic", 0)),
            free_cma=fields.get("free_cma", 0),
            boost=min(fields.get("boost", 0), fields["min"]),
        )
        # Old kernels print zones that have no memory.
        if fields.get("present", 1):
            zones.append(zone)
        else:
            gaps.pop(key, None)
    swap = _SWAP.search(body)
    return MemInfo(tuple(zones), gaps, page_kb * 1024, int(swap[1]) // page_kb if swap else 0)


def _sections(start: re.Pattern[str], body: str) -> dict[_Key, str]:
    """Each zone's text, up to the next zone's. A zone that comes again belongs to another dump."""
    matches = [match for match, _ in zip(start.finditer(body), range(_MAX_ZONES), strict=False)]
    sections: dict[_Key, str] = {}
    for match, following in zip(matches, [*matches[1:], None], strict=False):
        key = (int(match["node"] or 0), match["name"])
        if key in sections:
            break
        sections[key] = body[match.start() : following.start() if following else len(body)][:4000]
    return sections


def _free_list(section: str) -> tuple[int, tuple[int, ...], tuple[str, ...]] | None:
    """The page size in kB, and each order's count and types. None if an order is missing."""
    entries: list[tuple[int, int, str]] = []
    for count, kb, types, total in _BLOCKS.findall(section)[:32]:
        if int(kb) != entries[0][1] << len(entries) if entries else int(kb) not in _PAGE_KB:
            return None
        entries.append((int(count), int(kb), types))
        if total:
            break
    else:
        if len(entries) < ORDERS:
            return None
    counts, sizes, letters = zip(*entries, strict=True)
    return sizes[0], counts, letters
