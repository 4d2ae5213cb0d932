import random
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hca_emu.host.pages import (
    GFP,
    Caller,
    KernelRelease,
    MemoryState,
    OOMTask,
    PageAllocationError,
    PageAllocator,
    Reclaim,
    Zone,
)
from hca_emu.incidents.memory_states import FRAGMENTED, HOVERING

NO_RECLAIM = Reclaim(pages=0, blocks=0)
ONCE = GFP.KERNEL | GFP.NORETRY


def one_zone(blocks, kernel="6.12", mark=0, tasks=(), reclaim=NO_RECLAIM, **zone):
    blocks = (*blocks, *[0] * (11 - len(blocks)))
    return MemoryState((Zone("Normal", blocks, mark, mark, mark, **zone),), KernelRelease.parse(kernel), reclaim, tasks)


def serves(state, order, gfp=ONCE):
    try:
        PageAllocator(state).alloc_pages(order, gfp)
    except PageAllocationError:
        return False
    return True


def test_a_split_leaves_one_block_of_each_smaller_order_and_a_free_merges_them():
    allocator = PageAllocator(one_zone([0, 0, 0, 0, 2]))
    with allocator.alloc_pages(1):
        assert allocator.state.zones[0].free_blocks[:5] == (0, 1, 1, 1, 1)
    assert allocator.state.zones[0].free_blocks[:5] == (0, 0, 0, 0, 2)


def test_pages_that_were_apart_do_not_merge():
    allocator = PageAllocator(one_zone([8]))
    allocator.alloc_pages(count=4).close()
    assert allocator.state.zones[0].free_blocks[:3] == (8, 0, 0)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 7), st.integers(1, 40), st.booleans()), max_size=20), st.randoms())
def test_freeing_in_any_order_restores_the_lists(requests, chance):
    start = replace(FRAGMENTED, kernel=KernelRelease(6, 1), reclaim=NO_RECLAIM)
    allocator, held = PageAllocator(start), []
    for order, count, free_one in requests:
        try:
            held.append(allocator.alloc_pages(order, count=count))
        except PageAllocationError as error:
            assert error.order == order  # noqa: PT017
        if free_one and held:
            held.pop(chance.randrange(len(held))).close()
        assert allocator.free + sum(allocation.pages for allocation in held) == start.free
    chance.shuffle(held)
    for allocation in held:
        allocation.close()
    assert (allocator.state, allocator.used) == (start, 0)


@pytest.mark.parametrize("pages", [1, 37, 1700, 4000])
def test_pages_taken_in_bulk_leave_the_same_lists_as_pages_taken_singly(pages):
    bulk, singly = PageAllocator(FRAGMENTED), PageAllocator(FRAGMENTED)
    bulk.alloc_pages(count=pages)
    for _ in range(pages):
        singly.alloc_pages()
    assert bulk.state == singly.state


def test_the_old_rule_refuses_order_4_although_twenty_blocks_are_free():
    log = []
    with pytest.raises(PageAllocationError, match="above order 3 gets only one round") as refusal:
        PageAllocator(FRAGMENTED, log=log.append).kmalloc(65536, caller=Caller("kworker/0:4"))
    assert [(zone.zone.name, zone.blocks, zone.checks[-1]) for zone in refusal.value.zones] == [
        ("Normal", 5, (1, 3542, 6606)),
        ("DMA32", 6, (3, 204, 458)),
        ("DMA", 9, (0, 3958, 16111)),
    ]
    assert log[0] == "kworker/0:4: page allocation failure: order:4, mode:0x40d0"
    lists = "14590*4kB 1263*8kB 56*16kB 1*32kB 1*64kB 0*128kB 1*256kB 1*512kB 1*1024kB 1*2048kB 0*4096kB = 73296kB"
    assert f"Node 0 Normal: {lists}" in log


def test_order_3_passes_only_by_retrying_and_smaller_orders_pass_at_once():
    assert [serves(FRAGMENTED, order) for order in range(5)] == [True, True, True, False, False]
    assert [serves(FRAGMENTED, order, GFP.KERNEL) for order in (3, 4)] == [True, False]


def test_the_same_lists_pass_on_a_newer_kernel_or_under_the_default_watermarks():
    assert serves(replace(FRAGMENTED, kernel=KernelRelease(4, 4)), 4)
    assert serves(FRAGMENTED.with_min_free_kbytes(16384), 4)
    assert not serves(FRAGMENTED.with_min_free_kbytes(67584), 4)


@pytest.mark.parametrize("cure", [PageAllocator.drop_caches, PageAllocator.compact])
def test_dropping_caches_or_compacting_cures_fragmentation(cure):
    allocator = PageAllocator(FRAGMENTED)
    cure(allocator)
    assert allocator.kmalloc(65536).pages == 16


def test_kvmalloc_falls_back_without_a_word():
    log = []
    assert PageAllocator(FRAGMENTED, log=log.append).kvmalloc(65536).pages == 16
    assert log == []


@pytest.mark.parametrize(("kernel", "least"), [("2.6.22", 101), ("3.1", 103), ("3.2.15", 103), ("3.13", 101)])
def test_some_kernels_are_off_by_two(kernel, least):
    assert serves(one_zone([least], kernel, mark=100), 0)
    assert not serves(one_zone([least - 1], kernel, mark=100), 0)


@pytest.mark.parametrize(
    ("kernel", "gfp", "left"),
    [
        ("3.13", GFP.ATOMIC, 300),
        ("6.12", GFP.ATOMIC, 300),
        ("3.13", GFP.KSWAPD_RECLAIM, 600),
        ("6.12", GFP.KSWAPD_RECLAIM, 800),
        ("6.12", GFP.KERNEL | GFP.HIGH, 400),
        ("6.12", GFP.KERNEL, 800),
        ("6.12", GFP.KERNEL | GFP.MEMALLOC, 0),
    ],
)
def test_urgent_requests_reach_below_the_watermark(kernel, gfp, left):
    allocator = PageAllocator(one_zone([1000], kernel, mark=800))
    allocator.add_consumer("network", gfp).snatch()
    assert allocator.free == left


@pytest.mark.parametrize(("letter", "allowed"), [("H", GFP.ATOMIC), ("C", GFP.HIGHUSER_MOVABLE)])
def test_blocks_of_a_restricted_migrate_type_serve_only_their_own_requests(letter, allowed):
    state = one_zone([100, 0, 4], block_types=("UM", "", letter))
    assert serves(state, 2, allowed)
    assert not serves(state, 2)


def test_the_highatomic_reserve_does_not_count_for_ordinary_requests():
    state = one_zone([600], mark=100, highatomic=512)
    assert serves(state, 0, GFP.ATOMIC)
    assert not serves(state, 0)


def test_every_zone_goes_down_to_low_before_any_goes_to_min():
    start = MemoryState.fresh(16 << 30, nodes=2)
    allocator = PageAllocator(start)
    hog = allocator.add_consumer("hog", node=1)
    hog.grow(1000)
    assert [zone.present - zone.free for zone in allocator.state.zones] == [0, 0, 0, 1000]
    hog.grow(start.zones[3].free - start.zones[3].low)
    assert allocator.state.zones[3].free == start.zones[3].low
    assert allocator.state.zones[2].free == start.zones[2].free - 1000
    hog.shrink(1)
    assert allocator.free == start.free - hog.pages


def test_a_60_gb_host_fills_and_empties_in_a_few_steps():
    start = MemoryState.fresh(60 << 30)
    allocator = PageAllocator(start)
    with allocator.add_consumer("hog") as hog:
        assert hog.snatch() > 15_000_000
        assert allocator.state.zones[1].free == start.zones[1].min + start.zones[1].lowmem_reserve[2]
    assert allocator.state == start


def test_a_buffer_that_runs_out_part_way_is_unwound():
    log = []
    allocator = PageAllocator(HOVERING, log=log.append)
    with pytest.raises(PageAllocationError, match="NORETRY"):
        allocator.dma_buffer(65 * 4096, ONCE, direct_pages=4)
    assert log[0].endswith("page allocation failure. order:0, mode:0x10d0")
    assert any(line.startswith("Node 0 DMA32 free:9592kB") for line in log)
    assert allocator.state == HOVERING
    assert allocator.dma_buffer(65 * 4096, direct_pages=4).pages == 65


def test_a_competitor_takes_what_reclaim_frees():
    allocator = PageAllocator(replace(HOVERING, reclaim=Reclaim()))
    allocator.dma_buffer(200 * 4096, ONCE)
    rival = allocator.add_consumer("network", GFP.ATOMIC, appetite=1000)
    with pytest.raises(PageAllocationError):
        allocator.dma_buffer(200 * 4096, ONCE)
    assert rival.pages == allocator.holders["network"] == 1000


def test_time_and_chance_come_from_the_caller():
    def rounds(seed):
        slept = []
        state = one_zone([], cache=1000, reclaim=Reclaim(chance=0.3, seconds=0.5))
        PageAllocator(state, sleep=slept.append, random=random.Random(seed).random).alloc_pages()
        return slept

    assert rounds(1) == [0.5]
    assert rounds(2) == [0.5] * 3
    with pytest.raises(ValueError, match="needs the allocator's `random`"):
        PageAllocator(one_zone([], reclaim=Reclaim(chance=0.5))).alloc_pages()


TASKS = (
    OOMTask(1, "init", 9000),
    OOMTask(10, "sshd", 5000, oom_score_adj=-1000),
    OOMTask(11, "small", 100),
    OOMTask(12, "swapped", 200, swapped=900),
    OOMTask(13, "large", 1000),
)


def test_the_oom_killer_takes_the_largest_tasks_until_the_request_is_served():
    log, killed = [], []
    allocator = PageAllocator(one_zone([], tasks=TASKS, present=20000), log=log.append)
    allocator.on_kill.append(killed.append)
    assert allocator.alloc_pages(count=500).pages == 500
    assert [task.name for task in killed] == ["swapped", "large"]
    assert "invoked oom-killer: gfp_mask=0xcc0(GFP_KERNEL), order=0" in log[0]
    with pytest.raises(PageAllocationError, match="no task could be killed"):
        allocator.alloc_pages(count=5000)
    assert [task.name for task in allocator.tasks] == ["init", "sshd"]


@pytest.mark.parametrize(("order", "gfp"), [(4, GFP.KERNEL), (0, ONCE), (0, GFP.ATOMIC), (11, GFP.KERNEL)])
def test_a_request_that_may_fail_kills_nobody(order, gfp):
    allocator = PageAllocator(one_zone([], tasks=TASKS))
    with pytest.raises(PageAllocationError):
        allocator.alloc_pages(order, gfp)
    assert tuple(allocator.tasks) == TASKS


@pytest.mark.parametrize(
    ("kernel", "gfp", "mode"),
    [
        ("2.6.22", GFP.ATOMIC | GFP.HIGHMEM, 0x22),
        ("3.2", GFP.KERNEL | GFP.COMP, 0x40D0),
        ("4.4", GFP.KERNEL | GFP.COMP | GFP.NOWARN | GFP.ZERO, 0x240C2C0),
        ("4.14", GFP.ATOMIC | GFP.COMP, 0x1084020),
        ("5.4", GFP.KERNEL | GFP.COMP | GFP.ZERO, 0x40DC0),
        ("6.8", GFP.ATOMIC, 0x820),
    ],
)
def test_modes_are_those_that_each_kernel_prints(kernel, gfp, mode):
    assert gfp.encode(KernelRelease.parse(kernel)) == mode
    assert GFP.decode(mode, KernelRelease.parse(kernel)) == gfp
