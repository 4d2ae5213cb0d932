"""Device pools and the locked-memory limit."""

import contextlib
import errno
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hca_emu as hca
from hca_emu.host.pages import Reclaim
from hca_emu.incidents.memory_states import HOVERING
from hca_emu.ulp.fmr_pool import FMRPool

KIB = 1024
WRITABLE = hca.Access.LOCAL_WRITE | hca.Access.REMOTE_WRITE


def mgid(number):
    return b"\xff" + number.to_bytes(15)


def test_registration_fails_above_the_locked_memory_limit(fabric):
    pd = fabric.add_host(memlock="64K").open().alloc_pd()
    first = pd.reg_mr(32 * KIB)
    with pytest.raises(
        hca.ExhaustedError, match=r"8 pages pinned and this needs 32 more.*65536 bytes allows 16"
    ) as error:
        pd.reg_mr(128 * KIB)
    assert error.value.errno == errno.ENOMEM
    assert "160K" in error.value.fix
    first.close()
    assert pd.reg_mr(64 * KIB).length == 64 * KIB


def test_overlapping_regions_and_queue_rings_count_against_the_limit(fabric):
    host = fabric.add_host(memlock=64 * KIB)
    context, buffer = host.open(), bytearray(32 * KIB)
    pd = context.alloc_pd()
    pd.reg_mr(buffer)
    with pd.reg_mr(buffer), pytest.raises(hca.ExhaustedError, match="RLIMIT_MEMLOCK"):
        context.create_cq(1)
    context.create_cq(1)
    with pytest.raises(hca.ExhaustedError, match="9 pages pinned"):
        pd.reg_mr(buffer)


def test_a_limit_of_zero_gives_eperm_but_spares_the_kernel_and_on_demand_regions(fabric):
    host = fabric.add_host(memlock=0)
    pd = host.open().alloc_pd()
    with pytest.raises(hca.Refusal) as refusal:
        pd.reg_mr(1)
    assert refusal.value.errno == errno.EPERM
    pd.reg_mr(4096, hca.Access.ON_DEMAND)
    host.open(process=host.kernel).create_cq(1000)
    assert host.process.pinned_pages == host.kernel.pinned_pages == 0


def test_each_process_has_its_own_limit(fabric):
    host = fabric.add_host(memlock="4 KiB")
    privileged = host.add_process("root")
    privileged.memlock = None
    for process, size in ((host.process, 4096), (privileged, 40960), (host.add_process("other"), 4096)):
        host.open(process=process).alloc_pd().reg_mr(size)
        assert process.pinned_pages == size // 4096


@pytest.mark.parametrize("limit", ["lots", "-1", -1, "1.5M", "", True])
def test_a_limit_that_is_no_size_is_refused(fabric, limit):
    with pytest.raises(ValueError, match="memlock must be"):
        fabric.add_host(memlock=limit)


def test_one_process_starves_another_of_keys(fabric):
    host = fabric.add_host(profile="mlx5", max_mr=8)
    greedy, modest = (host.open(process=host.add_process(name)).alloc_pd() for name in ("greedy", "modest"))
    regions = [greedy.reg_mr(64) for _ in range(7)]
    modest.reg_mr(64)
    with pytest.raises(hca.ExhaustedError, match=r"8 MPT entries.*greedy\[2\] holds 7, modest\[3\] holds 1") as error:
        modest.reg_mr(64)
    assert (error.value.errno, "max_mr" in error.value.fix) == (errno.ENOMEM, True)
    regions.pop().close()
    modest.reg_mr(64)
    assert host.device.pools.use()["mpt"] == (8, 8, "max_mr", {"greedy[2]": 6, "modest[3]": 2})


def test_one_process_starves_another_of_translation_entries(fabric):
    host = fabric.add_host(profile="mlx4", num_mtt=128)
    greedy = host.add_process("greedy")
    host.open(process=greedy).alloc_pd().reg_mr(257 * 4096)
    pd = host.open().alloc_pd()
    with pytest.raises(hca.ExhaustedError) as error:
        pd.reg_mr(300 * 4096)
    assert error.value.why == (
        "300 pages need a block of 512 MTT entries, the largest free one has 256, "
        "and 640 of the device's 1024 are in use (greedy[2] holds 512, firmware holds 128)"
    )
    assert "num_mtt or log_mtts_per_seg" in error.value.fix
    assert host.process.pinned_pages == 0
    greedy.close()
    pd.reg_mr(300 * 4096)


def test_a_fragmented_table_refuses_a_region_that_would_fit_by_count(fabric):
    pd = fabric.add_host(num_mtt=8).open().alloc_pd()
    for region in [pd.reg_mr(1) for _ in range(8)][::2]:
        region.close()
    with pytest.raises(hca.ExhaustedError, match="largest free one has 8, and 32 of the device's 64"):
        pd.reg_mr(9 * 4096)


@pytest.mark.parametrize("setting", ["max_qp", "max_cq", "max_pd", "max_srq", "max_mcast_grp", "max_mcast_qp_attach"])
def test_exhaustion_names_the_holder_and_the_setting(fabric, setting):
    context = fabric.add_host(**{setting: 2}).open()

    def take_one_of_each(number):
        pd = context.alloc_pd()
        pd.create_srq(1)
        qp = pd.create_qp(hca.QPType.UD, send_cq=context.create_cq(1))
        qp.attach_mcast(mgid(number if setting == "max_mcast_grp" else 0), 0xC000)

    take_one_of_each(0)
    take_one_of_each(1)
    with pytest.raises(hca.ExhaustedError, match=rf"(?s)this needs 1 \(python\[1\] holds 2\).*raise {setting} "):
        take_one_of_each(2)


def test_a_released_fmr_stays_usable_until_the_pool_is_flushed(fabric):
    near, far = fabric.add_host(), fabric.add_host(profile="mthca")
    contexts = near.open(), far.open(process=far.kernel)
    pds = [context.alloc_pd() for context in contexts]
    qp, peer = (pd.create_qp(hca.QPType.RC, send_cq=pd.context.create_cq(4)) for pd in pds)
    fabric.connect(qp, peer)
    target = bytearray(4096)
    pool = FMRPool(pds[1], WRITABLE, size=2, max_pages=4, dirty_watermark=2)
    fmr = pool.map(far.dma_map(target).pages, 0x1000)
    pool.release(fmr)

    def write(text):
        qp.post_write(text, to=fmr.remote())
        fabric.run_until_idle()
        return qp.send_cq.poll()[0].status

    assert write(b"late") is hca.WCStatus.SUCCESS
    pool.flush()
    assert write(b"gone") is hca.WCStatus.REM_ACCESS_ERR
    assert target[:4] == b"late"


def test_worn_fmrs_wait_for_the_dirty_watermark_and_an_empty_pool_gives_eagain(fabric):
    pd = fabric.add_host(profile="mthca").open().alloc_pd()
    pool = FMRPool(pd, WRITABLE, size=2, max_pages=1, dirty_watermark=2, max_remaps=1)
    first, second = pool.map([0x1000], 0), pool.map([0x2000], 0)
    pool.release(first)
    with pytest.raises(hca.ExhaustedError, match="1 are in use and 1 wait") as error:
        pool.map([0x3000], 0)
    assert error.value.errno == errno.EAGAIN
    pool.release(second)
    assert (pool.free, pool.dirty, first.maps) == (2, 0, 0)
    with pytest.raises(hca.Refusal, match="not handed it out"):
        pool.release(second)


def test_a_caching_pool_shares_a_mapping(fabric):
    pd = fabric.add_host(profile="mthca").open().alloc_pd()
    with FMRPool(pd, WRITABLE, size=1, max_pages=1, dirty_watermark=1, cache=True) as pool:
        fmr = pool.map([0x1000], 0)
        assert (pool.map([0x1000], 0), fmr.maps) == (fmr, 1)
        pool.release(fmr)
        pool.release(fmr)
        pool.release(pool.map([0x2000], 0))
        assert pool.map([0x1000], 0).maps == 3
    assert fmr.closed


def test_a_pool_that_the_table_cannot_hold_leaves_nothing_behind(fabric):
    host = fabric.add_host(profile="mthca", num_mtt=128)
    pd = host.open().alloc_pd()
    before = host.device.pools.use()
    with pytest.raises(hca.ExhaustedError, match="MTT entries"):
        FMRPool(pd, WRITABLE, size=4, max_pages=256, dirty_watermark=1)
    assert host.device.pools.use() == before


SHARED = memoryview(bytearray(1 << 18))
VERBS = {
    "pd": lambda pd, cq, size: pd.context.alloc_pd(),
    "cq": lambda pd, cq, size: pd.context.create_cq(size),
    "resize": lambda pd, cq, size: cq.resize(size),
    "qp": lambda pd, cq, size: pd.create_qp(hca.QPType.RC, send_cq=cq, max_send_wr=size),
    "srq": lambda pd, cq, size: pd.create_srq(size),
    "mr": lambda pd, cq, size: pd.reg_mr(SHARED[size : size * 60]),
    "rereg": lambda pd, cq, size: pd.reg_mr(size).rereg(SHARED[: size * 60]),
    "fmr": lambda pd, cq, size: pd.alloc_fmr(WRITABLE, max_pages=size % 200 + 1),
    "mcast": lambda pd, cq, size: pd.create_qp(hca.QPType.UD, send_cq=cq).attach_mcast(mgid(size % 3), 0xC000),
}
STEPS = st.tuples(st.sampled_from([*VERBS, "close"]), st.integers(0, 2), st.integers(1, 4000))


@settings(derandomize=True, max_examples=80, deadline=None)
@given(
    st.sampled_from(["generic", "mthca", "mlx4"]),
    st.sampled_from([7400, 8100]),
    st.lists(STEPS, min_size=5, max_size=40),
)
def test_every_pool_returns_to_its_starting_level(profile, min_free_kbytes, steps):
    limits = {"max_qp": 2, "max_cq": 6, "max_pd": 5, "max_srq": 2, "max_mr": 14, "num_mtt": 64, "max_mcast_grp": 2}
    memory = replace(HOVERING.with_min_free_kbytes(min_free_kbytes), reclaim=Reclaim(pages=0, blocks=0))
    with hca.Fabric() as fabric:
        host = fabric.add_host(profile=profile, memory=memory, memlock="300K", **limits)
        processes = [host.kernel, host.process, host.add_process("other")]

        def level():
            return host.device.pools.use(), host.memory.state, [process.pinned_pages for process in processes]

        start = level()
        contexts = [host.open(process=process) for process in processes]
        bases = [(context.alloc_pd(), context.create_cq(1)) for context in contexts]
        for verb, owner, size in steps:
            before, made = level(), list(contexts[owner].resources)
            if verb == "close":
                with contextlib.suppress(IndexError):
                    made[2 + size % 3].close_with_users()
                continue
            try:
                VERBS[verb](*bases[owner], size)
            except hca.Refusal:
                if list(contexts[owner].resources) == made:
                    assert level() == before
        for process in processes:
            process.close()
        assert level() == start
        assert host.memory.used == 0
        if profile == "generic":
            assert host.open(process=host.kernel).alloc_pd().reg_mr(64 * 8 * 4096), "the table is one block again"
