"""How each vendor's driver serves kernel code, by a profile's `kernel_queues`, and its functions' names in logs."""

from typing import NamedTuple

FMR_MAP_FUNCTION = "mthca_arbel_map_phys_fmr"  # where a driver with `fmr_alloc_loses_errors` oopses


class QueueQuirks(NamedTuple):
    direct_pages: int  # a larger ring is built page by page
    one_early_array: bool  # for both queues and before the ring, or one for each and last
    ring_function: str
    callers: dict[str, tuple[str, ...]]  # innermost first
    pd_takes_mpt: bool = False  # for the driver's own DMA MR
    recv_header_bytes: int = 0
    min_recv_bytes: int = 0  # of a receive WQE


QUEUE_QUIRKS = {
    "generic": QueueQuirks(2, False, "hca_buf_alloc", {kind: (f"hca_create_{kind}",) for kind in ("qp", "cq", "srq")}),
    "mthca": QueueQuirks(
        4,
        True,
        "mthca_buf_alloc",
        {
            "qp": ("mthca_alloc_qp_common", "mthca_alloc_qp", "mthca_create_qp"),
            "cq": ("mthca_alloc_cq_buf", "mthca_init_cq", "mthca_create_cq"),
            "srq": ("mthca_alloc_srq", "mthca_create_srq"),
        },
        pd_takes_mpt=True,
        recv_header_bytes=16,
        min_recv_bytes=64,
    ),
    "mlx4": QueueQuirks(
        2,
        False,
        "mlx4_buf_alloc",
        {
            "qp": ("create_qp_common", "mlx4_ib_create_qp"),
            "cq": ("mlx4_ib_alloc_cq_buf", "mlx4_ib_create_cq"),
            "srq": ("mlx4_ib_create_srq",),
        },
    ),
}
