import errno

import pytest
from endpoints import End, connected

import hca_emu as hca
from hca_emu import Access, QPType


@pytest.mark.parametrize("profile", hca.profile_names())
def test_every_profile_moves_data_and_only_generic_tells_keys_apart(fabric, profile):
    a, b = connected(fabric, profile=profile)
    a.qp.post_write(bytes(range(64)), b.mr.remote())
    a.qp.post_fetch_add(a.mr[:8], b.mr.remote(64), 1)
    assert all(wc.ok for wc in a.cq.wait(2))
    assert b.buffer[:65] == bytes(range(64)) + b"\x01"
    assert (b.mr.lkey != b.mr.rkey) == (profile == "generic")


@pytest.mark.parametrize("profile", hca.profile_names())
def test_the_advertised_maximum_can_be_had(fabric, profile):
    end = End(fabric, "a", profile=profile)
    limits = end.ctx.query_device()
    cq = end.ctx.create_cq(limits.max_cqe)
    srq = end.pd.create_srq(limits.max_srq_wr, max_sge=limits.max_srq_sge)
    depth, sges = limits.max_qp_wr, limits.max_sge
    qp = end.pd.create_qp(
        QPType.RC, send_cq=cq, max_send_wr=depth, max_recv_wr=depth, max_send_sge=sges, max_recv_sge=sges
    )
    assert (cq.cqe, srq.max_wr, qp.cap[:4]) == (limits.max_cqe, limits.max_srq_wr, (depth, depth, sges, sges))


@pytest.mark.parametrize(
    ("profile", "cqe", "send_wr", "recv_wr"),
    [("generic", 100, 100, 100), ("mthca-tavor", 127, 100, 100), ("mthca", 127, 128, 128), ("mlx4", 127, 123, 128)],
)
def test_queue_sizes_are_rounded_as_the_driver_does(fabric, profile, cqe, send_wr, recv_wr):
    end = End(fabric, "a", profile=profile, qp={"max_send_wr": 100, "max_recv_wr": 100, "max_send_sge": 16})
    assert (end.ctx.create_cq(100).cqe, *end.qp.cap[:2]) == (cqe, send_wr, recv_wr)


def test_mthca_reuses_the_lowest_index_under_a_new_generation(fabric):
    end = End(fabric, "a", profile="mthca")
    numbers = [end.qp.qp_num, end.pd.create_qp(QPType.UD, send_cq=end.cq).qp_num]
    end.pd.create_qp(QPType.RC, send_cq=end.cq).close()
    assert [*numbers, end.pd.create_qp(QPType.RC, send_cq=end.cq).qp_num] == [0x404, 0x405, 0x10406]


@pytest.mark.parametrize(("profile", "key"), [("mthca", 0x40004000), ("mthca-tavor", 0x400040)])
def test_the_key_of_index_64_after_32_frees(fabric, profile, key):
    pd = fabric.add_host(profile=profile, reserved_mrs=64, max_mr=2**17 - 64).open().alloc_pd()
    for _ in range(32):
        pd.reg_mr(1).close()
    assert pd.reg_mr(1).rkey == key


def test_numbers_wrap_round_past_those_in_use(fabric):
    end = End(fabric, "a", max_mr=3, reserved_mrs=1)
    keys = set()
    for _ in range(20):
        with end.pd.reg_mr(1) as mr:
            keys.add(mr.lkey)
    assert len(keys) == 20
    assert end.mr.lkey >> 8 not in {key >> 8 for key in keys}


def test_mthca_queues_use_up_regions(fabric):
    ctx = fabric.add_host(profile="mthca", max_mr=2).open()
    cq = ctx.create_cq(1)
    ctx.alloc_pd().create_qp(QPType.RC, send_cq=cq)
    with pytest.raises(hca.ExhaustedError, match="MPT entries"):
        ctx.alloc_pd().reg_mr(1)


@pytest.mark.parametrize(("profile", "code"), [("generic", errno.ENOMEM), ("ehca", errno.ENOSPC)])
def test_the_errno_at_the_qp_limit(fabric, profile, code):
    end = End(fabric, "a", profile=profile, max_qp=1)
    with pytest.raises(hca.ExhaustedError) as caught:
        end.pd.create_qp(QPType.RC, send_cq=end.cq)
    assert caught.value.errno == code


def test_what_a_device_lacks_is_unsupported(fabric):
    e = End(fabric, "a", profile="mthca")
    for call in (
        e.ctx.open_xrcd,
        e.pd.alloc_mw,
        lambda: e.ctx.alloc_dm(8),
        lambda: e.pd.alloc_mr(1),
        lambda: e.pd.reg_mr(8, Access.ON_DEMAND),
        lambda: e.ctx.create_cq(1, timestamps=True),
        lambda: e.pd.create_qp(QPType.XRC_SEND, send_cq=e.cq),
    ):
        with pytest.raises(hca.UnsupportedError, match="mthca profile"):
            call()
