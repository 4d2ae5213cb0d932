"""Allocation flags, and the `mode:0x...` number that each kernel prints for them."""

import enum
import functools

from .kernel import KernelRelease


class GFP(enum.Flag):
    """Allocation flags, with Linux's names less their prefix. `encode` and `decode` convert a release's own values."""

    DMA = enum.auto()
    HIGHMEM = enum.auto()
    DMA32 = enum.auto()
    MOVABLE = enum.auto()
    HIGH = enum.auto()
    IO = enum.auto()
    FS = enum.auto()
    DIRECT_RECLAIM = enum.auto()
    KSWAPD_RECLAIM = enum.auto()
    NOWARN = enum.auto()
    RETRY_MAYFAIL = enum.auto()
    NOFAIL = enum.auto()
    NORETRY = enum.auto()
    MEMALLOC = enum.auto()
    COMP = enum.auto()
    ZERO = enum.auto()
    NOMEMALLOC = enum.auto()
    HARDWALL = enum.auto()
    THISNODE = enum.auto()

    ATOMIC = HIGH | KSWAPD_RECLAIM
    NOIO = DIRECT_RECLAIM | KSWAPD_RECLAIM
    NOFS = NOIO | IO
    KERNEL = NOFS | FS
    USER = KERNEL | HARDWALL
    HIGHUSER = USER | HIGHMEM
    HIGHUSER_MOVABLE = HIGHUSER | MOVABLE

    @classmethod
    def decode(cls, mode: int, kernel: KernelRelease) -> "GFP":
        """Return the flags for the number that this kernel prints after `mode:`."""
        flags = cls(sum(flag.value for flag, bit in _bits(kernel).items() if mode & bit))
        return flags if kernel.has_highatomic else flags | cls.KSWAPD_RECLAIM

    @classmethod
    def from_names(cls, names: str) -> "GFP":
        """Read `GFP_KERNEL|__GFP_COMP`. Unknown names are dropped: see unknown_names()."""
        flags = cls(0)
        for name in names.upper().split("|"):
            if name != "__GFP_ATOMIC":  # a single bit, which __GFP_HIGH always accompanies
                flags |= _named(name) or cls(0)
        return flags

    @staticmethod
    def unknown_names(names: str) -> list[str]:
        """Return the names in text such as `GFP_KERNEL|__GFP_COMP` that are not known."""
        return [name for name in names.upper().split("|") if _named(name) is None]

    def encode(self, kernel: KernelRelease) -> int:
        """Return the number that this kernel would print after `mode:`."""
        mode = sum(bit for flag, bit in _bits(kernel).items() if flag in self)
        if self.is_atomic and (4, 4) <= kernel < (6, 3):
            mode |= 0x80000 if kernel < (5, 1) else 0x200
        return mode

    @property
    def is_atomic(self) -> bool:
        """Whether the request cannot wait for reclaim, and may use the reserves instead."""
        return GFP.HIGH in self and GFP.DIRECT_RECLAIM not in self

    def __str__(self) -> str:
        base = next((group for group in _GROUPS if group in self), GFP(0))
        names = [f"GFP_{base.name}"] if base else []
        return "|".join(names + [f"__GFP_{flag.name}" for flag in self & ~base])


_GROUPS = (GFP.HIGHUSER_MOVABLE, GFP.HIGHUSER, GFP.USER, GFP.KERNEL, GFP.NOFS, GFP.NOIO, GFP.ATOMIC)
_HUGE = GFP.HIGHUSER_MOVABLE & ~GFP.NOIO | GFP.COMP | GFP.NOMEMALLOC | GFP.NOWARN
_OTHER_NAMES = {
    "NOWAIT": GFP.KSWAPD_RECLAIM,
    "RECLAIM": GFP.NOIO,
    "REPEAT": GFP.RETRY_MAYFAIL,
    "KERNEL_ACCOUNT": GFP.KERNEL,
    "TEMPORARY": GFP.KERNEL,
    "TRANSHUGE_LIGHT": _HUGE,
    "TRANSHUGE": _HUGE | GFP.DIRECT_RECLAIM,
}
# These have no bearing on whether a request succeeds.
_HARMLESS = """
    ACCOUNT COLD KMEMCG NOACCOUNT NOLOCKDEP NOTRACK NO_OBJ_EXT OTHER_NODE RECLAIMABLE SKIP_KASAN SKIP_KASAN_POISON
    SKIP_KASAN_UNPOISON SKIP_ZERO WRITE ZEROTAGS
"""
_OTHER_NAMES |= dict.fromkeys(_HARMLESS.split(), GFP(0))
_FIXED_BITS = {GFP.DMA: 1, GFP.HIGHMEM: 2, GFP.DMA32: 4, GFP.MOVABLE: 8, GFP.HIGH: 0x20, GFP.IO: 0x40, GFP.FS: 0x80}
# The others, with their bit before Linux 5.1 and since.
_MOVED_BITS = {
    GFP.NOWARN: (0x200, 0x2000),
    GFP.RETRY_MAYFAIL: (0x400, 0x4000),
    GFP.NOFAIL: (0x800, 0x8000),
    GFP.NORETRY: (0x1000, 0x10000),
    GFP.MEMALLOC: (0x2000, 0x20000),
    GFP.COMP: (0x4000, 0x40000),
    GFP.ZERO: (0x8000, 0x100),
    GFP.NOMEMALLOC: (0x10000, 0x80000),
    GFP.HARDWALL: (0x20000, 0x100000),
    GFP.THISNODE: (0x40000, 0x200000),
}
# From which release on, DIRECT_RECLAIM (once __GFP_WAIT) and KSWAPD_RECLAIM.
_RECLAIM_BITS = (
    ((5, 1), 0x400, 0x800),
    ((4, 18), 0x200000, 0x400000),
    ((4, 10), 0x400000, 0x1000000),
    ((4, 4), 0x400000, 0x2000000),
    ((0, 0), 0x10, 0),
)


def _named(name: str) -> GFP | None:
    short = name.removeprefix("__").removeprefix("GFP_")
    return GFP.__members__.get(short) or _OTHER_NAMES.get(short)


@functools.lru_cache(maxsize=64)
def _bits(kernel: KernelRelease) -> dict[GFP, int]:
    _, direct, kswapd = next(row for row in _RECLAIM_BITS if kernel >= row[0])
    moved = {flag: bits[kernel >= (5, 1)] for flag, bits in _MOVED_BITS.items()}
    return {**_FIXED_BITS, **moved, GFP.DIRECT_RECLAIM: direct, GFP.KSWAPD_RECLAIM: kswapd}
