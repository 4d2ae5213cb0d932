"""A card grants as inline data whatever room its send WQE has. The figures follow rdma-core's providers."""

import pytest

import hca_emu as hca


@pytest.mark.parametrize(
    ("profile", "kind", "sges", "asked", "granted"),
    [
        ("generic", "RC", 1, 0, 0),
        ("mlx5", "RC", 1, 0, 60),
        ("mlx5", "RC", 1, 60, 60),
        ("mlx5", "RC", 1, 61, 124),
        ("mlx5", "UC", 5, 0, 124),
        ("mlx5", "UD", 1, 150, 188),
        ("mlx5", "RC", 1, 988, 988),
        ("mlx4", "RC", 1, 0, 28),
        ("mlx4", "RC", 1, 29, 88),
        ("mlx4", "RC", 1, 220, 448),
        ("mlx4", "UD", 1, 0, 60),
        ("mlx4", "UD", 1, 61, 180),
    ],
)
def test_inline_data_fills_the_wqe(fabric, profile, kind, sges, asked, granted):
    context = fabric.add_host(profile=profile).open()
    sizes = {"max_send_sge": sges, "max_inline_data": asked}
    qp = context.alloc_pd().create_qp(hca.QPType[kind], send_cq=context.create_cq(4), **sizes)
    assert qp.cap.max_inline_data == granted
