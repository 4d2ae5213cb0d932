"""The memory of the reports' hosts, as their kernels printed it."""

from ..host.pages import KernelRelease, MemoryState, OOMTask, Reclaim, Zone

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
    KernelRelease(3, 2, 15),
    AFTER_A_FAILURE,
)

# A Lustre server that was 55 pages above its threshold.
HOVERING = MemoryState(
    (
        Zone("DMA", (6, 4, 4, 4, 3, 0, 2, 0, 2, 0, 2), 5, 6, 7, (0, 3255, 4013), present=2665),
        Zone("DMA32", (48, 33, 26, 3, 1, 1, 1, 0, 0, 0, 2), 1641, 2051, 2461, (0, 0, 757), 0, 833432, 33627, drift=51),
        Zone("Normal", (0, 0, 1, 1, 0, 1, 1, 0, 1, 0, 0), 381, 476, 571, (0, 0, 0), 0, 193920, cache=29074, drift=-29),
    ),
    KernelRelease(2, 6, 22),
    AFTER_A_FAILURE,
)

# A Xen dom0 on which the OOM killer ran with 58 GiB free. These tasks are its largest, and those of one login.
IDLE = MemoryState(
    (
        Zone("DMA", (0, 0, 1, 0, 2, 1, 1, 0, 1, 1, 3), 2, 2, 3, (0, 1980, 60135, 60135), present=3972),
        Zone("DMA32", (1, 12, 7, 2, 1, 2, 0, 1, 1, 2, 491), 258, 322, 387, (0, 0, 58154, 58154), 0, 507782, 2088),
        Zone("Normal", (67, 34, 16, 38, 26, 22, 15, 2, 1, 3, 14354), 7587, 9483, 11380, present=14887608, cache=55610),
    ),
    KernelRelease(3, 13),
    tasks=(
        OOMTask(606, "cupsd", 893, 40, total_vm=18680),
        OOMTask(1427, "sshd", 762, 33, oom_score_adj=-1000, total_vm=15341),
        OOMTask(1613, "polkitd", 1045, 48, total_vm=73631),
        OOMTask(2004, "console-kit-dae", 997, 39, total_vm=148275),
        OOMTask(2378, "opensm", 784, 23, total_vm=82712),
        OOMTask(2450, "whoopsie", 1269, 74, uid=106, total_vm=91259),
        OOMTask(2453, "libvirtd", 3220, 114, total_vm=93762),
        OOMTask(2634, "sshd", 1058, 54, total_vm=26407),
        OOMTask(2671, "sshd", 501, 52, uid=1000, total_vm=26407),
        OOMTask(2672, "bash", 1040, 17, uid=1000, total_vm=7041),
        OOMTask(2749, "sudo", 547, 36, total_vm=17566),
        OOMTask(2750, "bash", 1074, 16, total_vm=7063),
        OOMTask(2889, "ib_rdma_lat", 213, 12, total_vm=3732),
    ),
    swap=8379391,
)
