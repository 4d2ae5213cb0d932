"""Hosts short of memory. The figures are those of public reports from 2007 to 2014."""

from hca_emu.host.pages import Kernel, MemoryState, Reclaim, Zone

AFTER_A_FAILURE = Reclaim(futile_rounds=1)

# An SRP target on which an order-4 request failed.
FRAGMENTED = MemoryState(
    (
        Zone("DMA", (1, 1, 1, 0, 2, 1, 1, 0, 1, 1, 3), 16, 20, 24, (0, 3495, 16095, 16095), present=3911),
        Zone(
            "DMA32",
            (1923, 2433, 3088, 16, 3, 1, 1, 1, 0, 0, 0),
            *(3666, 4582, 5499),
            (0, 0, 12600, 12600),
            present=894912,
            cache=754473,
            drift=-179,
        ),
        Zone(
            "Normal",
            (14590, 1263, 56, 1, 1, 0, 1, 1, 1, 1, 0),
            *(13213, 16516, 19819),
            present=3225600,
            cache=2938638,
            drift=-175,
        ),
    ),
    Kernel(3, 2, 15),
    AFTER_A_FAILURE,
)

# A Lustre server that was 55 pages above its threshold.
HOVERING = MemoryState(
    (
        Zone("DMA", (6, 4, 4, 4, 3, 0, 2, 0, 2, 0, 2), 5, 6, 7, (0, 3255, 4013), present=2665),
        Zone(
            "DMA32",
            (48, 33, 26, 3, 1, 1, 1, 0, 0, 0, 2),
            1641,
            2051,
            2461,
            (0, 0, 757),
            0,
            833432,
            cache=33627,
            drift=51,
        ),
        Zone("Normal", (0, 0, 1, 1, 0, 1, 1, 0, 1, 0, 0), 381, 476, 571, (0, 0, 0), 0, 193920, cache=29074, drift=-29),
    ),
    Kernel(2, 6, 22),
    AFTER_A_FAILURE,
)
