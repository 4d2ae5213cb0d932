"""Drivers and processes on a host whose memory is simulated."""

import errno
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import hca_emu as hca
from hca_emu.host.dumps import LogError, diagnose
from hca_emu.host.pages import KernelRelease, MemoryState, PageAllocationError, Reclaim
from hca_emu.incidents.memory_states import FRAGMENTED, HOVERING

MIB = 1 << 20


def srp_channel(host, depth=4096, process=None):
    """The queues of one SRP login. The first call's SRQ is left to the context."""
    context = host.open(process=process or host.kernel)
    pd = context.alloc_pd()
    srq, cq = pd.create_srq(16), context.create_cq(64 + depth)
    sizes = {"max_send_wr": depth, "max_send_sge": 29, "max_inline_data": 0}
    return lambda: pd.create_qp(hca.QPType.RC, send_cq=cq, srq=srq, **sizes)


def lustre_connection(context):
    pd, cq = context.alloc_pd(), context.create_cq(2072)
    sizes = {"max_send_wr": 2056, "max_recv_wr": 16, "max_send_sge": 1, "max_recv_sge": 1, "max_inline_data": 0}
    return pd.create_qp(hca.QPType.RC, send_cq=cq, **sizes)


def test_a_kernel_qp_fails_on_its_order_4_array_and_gives_everything_back(fabric):
    host = fabric.add_host(profile="mlx4", memory=FRAGMENTED)
    create_qp = srp_channel(host)
    before = host.memory.used, host.memory.free, host.device.pools.use()
    with pytest.raises(PageAllocationError, match="array of 8192 work request ids") as refusal:
        create_qp()
    assert (refusal.value.errno, refusal.value.order) == (errno.ENOMEM, 4)
    assert (host.memory.used, host.memory.free, host.device.pools.use()) == before
    assert "kworker/0:0: page allocation failure: order:4, mode:0x40d0" in host.log
    assert "mlx4_ib_create_qp" in host.log
    assert [diagnosis.verdict for diagnosis in diagnose(str(host.log))] == ["refused"]


@pytest.mark.parametrize(("depth", "reclaims"), [(2043, False), (2044, True), (4091, True)])
def test_a_shorter_send_queue_passes(fabric, depth, reclaims):
    host = fabric.add_host(profile="mlx4", memory=FRAGMENTED)
    srp_channel(host, depth)()
    assert (host.memory.free + host.memory.used > FRAGMENTED.free) == reclaims


@pytest.mark.parametrize(
    "cure",
    [{"wrid_vmalloc": "always"}, {"memory": replace(FRAGMENTED, kernel=KernelRelease(6, 1))}],
    ids=["vmalloc", "6.1"],
)
def test_the_fixed_driver_creates_the_same_qp(fabric, cure):
    host = fabric.add_host(profile="mlx4", **{"memory": FRAGMENTED, **cure})
    create_qp = srp_channel(host)
    before = host.memory.used
    create_qp()
    assert host.memory.used - before == 1024 + 16
    assert "page allocation failure" not in host.log


def test_a_process_keeps_its_own_array_so_its_qp_passes(fabric):
    host = fabric.add_host(profile="mlx4", memory=FRAGMENTED)
    srp_channel(host, process=host.process)()
    assert host.memory.used == host.process.pinned_pages == 1 + 64 + 1024


@pytest.mark.parametrize(("profile", "qp_pages", "array_pages"), [("mthca", 65, 16), ("mthca-tavor", 33, 8)])
def test_mthca_sizes_its_queues(fabric, profile, qp_pages, array_pages):
    host = fabric.add_host(profile=profile, memory=1 << 30)
    lustre_connection(host.open(process=host.kernel))
    assert host.memory.holders == {"kworker/0:0": 32 + qp_pages + array_pages}
    assert host.device.pools.use()["mpt"].used == 3


def test_forced_noretry_fails_a_ring_part_way(fabric):
    host = fabric.add_host(profile="mthca", memory=HOVERING)
    context = host.open(process=host.add_process("ib_cm/2", in_kernel=True))
    first = context.create_cq(2072)
    with pytest.raises(PageAllocationError, match="131072-byte ring"):
        context.create_cq(2072)
    assert "ib_cm/2: page allocation failure. order:0, mode:0x10d0" in host.log
    first.close()
    assert host.memory.state == HOVERING


def test_without_noretry_the_ring_waits_for_reclaim(fabric):
    host = fabric.add_host(profile="mthca", memory=HOVERING, dma_noretry="never")
    context = host.open(process=host.kernel)
    assert [context.create_cq(2072).cqe for _ in range(5)] == [4095] * 5


def test_reclaim_takes_virtual_time_and_survives_a_context_closed_meanwhile(fabric):
    host = fabric.add_host(memory=replace(HOVERING, reclaim=Reclaim(seconds=0.25)), dma_noretry="never")
    context = host.open(process=host.kernel)
    context.create_cq(8191)
    assert fabric.now == 0.25
    fabric.call_later(0.1, context.close)
    with pytest.raises(hca.ClosedError):
        context.create_cq(65535)
    assert host.memory.used == 0


def test_registered_memory_comes_out_of_the_host_and_overlaps_count_once(fabric):
    host = fabric.add_host(memory=4 * MIB)
    pd, view = host.open().alloc_pd(), memoryview(bytearray(3 * MIB))
    regions = [pd.reg_mr(view[: 2 * MIB]), pd.reg_mr(view[MIB:]), pd.reg_mr(view)]
    assert (host.memory.used, host.process.pinned_pages) == (768, 1792)
    with pytest.raises(PageAllocationError, match="cannot register memory"):
        pd.reg_mr(2 * MIB)
    for region, left in zip(regions[::-1], (768, 512, 0), strict=True):
        region.close()
        assert host.memory.used == left
    assert host.memory.state == MemoryState.fresh(4 * MIB)


def test_a_kernel_log_gives_a_host_in_its_state(fabric, tmp_path):
    host = fabric.add_host(memory=Path(__file__).parent / "logs/numa-6.1.txt")
    with pytest.raises(PageAllocationError, match="kept for atomic requests"):
        host.memory.alloc_pages(5)
    (tmp_path / "log").write_text("link up")
    with pytest.raises(LogError, match="no Mem-Info"):
        fabric.add_host("b", memory=tmp_path / "log")
    assert "b" not in fabric.hosts


def test_the_default_host_has_plenty(fabric):
    assert fabric.add_host().memory.alloc_pages(count=1 << 28).pages == 1 << 28


def test_the_default_host_does_not_import_the_allocator():
    program = """
import sys, hca_emu
host = hca_emu.Fabric().add_host(profile="mthca")
host.open(process=host.kernel).create_cq(16)
host.open().alloc_pd().reg_mr(64)
assert "hca_emu.host.pages" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_memory_may_be_a_size_with_a_unit(fabric):
    assert fabric.add_host(memory="16G").memory.state == fabric.add_host(memory=16 << 30).memory.state
