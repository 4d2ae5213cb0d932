import pytest
from transport.rig import BLANK, EVERYTHING, End, pair, pattern, statuses

import hca_emu as hca
from hca_emu import SGE, Access, RemoteAddress


def write(a, to):
    a.qp.post_write(b"data", to)
    [wc] = a.sent()
    return wc


def bound(b, window_type, access=Access.REMOTE_WRITE):
    window = b.pd.alloc_mw(window_type)
    b.qp.post_bind(window, b.mr, access, offset=100, length=8)
    assert statuses(b.sent()) == ["SUCCESS"]
    return window


@pytest.mark.parametrize("window_type", [1, 2])
def test_a_window_opens_its_part_of_a_region_and_no_more(fabric, window_type):
    a, b = pair(fabric)
    window = bound(b, window_type)
    assert write(a, window.remote(4)).ok
    assert "8 bytes long" in write(a, window.remote(5)).explain()
    assert b.memory[103:109] == bytes([BLANK]) + b"data" + bytes([BLANK])


def test_a_zero_based_window_is_addressed_from_zero(fabric):
    a, b = pair(fabric)
    assert write(a, RemoteAddress(0, bound(b, 2, Access.REMOTE_WRITE | Access.ZERO_BASED).rkey)).ok
    assert b.memory[100:104] == b"data"


def test_rebinding_a_type_1_window_retires_its_key(fabric):
    a, b = pair(fabric)
    window = bound(b, 1)
    old = window.remote()
    b.qp.post_bind(window, b.mr, Access.REMOTE_WRITE)
    b.sent()
    assert "out of date" in write(a, old).explain()


def test_a_type_2_window_serves_only_the_qp_that_bound_it(fabric):
    a, b = pair(fabric)
    window = bound(b, 2)
    a.qp, b.qp = a.new_qp(), b.new_qp()
    fabric.connect(a.qp, b.qp)
    assert "is bound to QP" in write(a, window.remote()).explain()


def test_a_send_with_invalidate_closes_the_window_and_frees_its_region(fabric):
    a, b = pair(fabric)
    window = bound(b, 2)
    with pytest.raises(hca.BusyError):
        b.mr.close()
    b.qp.post_recv()
    a.qp.post_send(invalidate=window.rkey)
    assert [wc.invalidated_rkey for wc in b.received()] == [window.rkey]
    a.sent()
    assert "was invalidated" in write(a, window.remote()).explain()
    b.mr.close()


def test_a_window_needs_a_region_that_allows_binding(fabric):
    _, b = pair(fabric)
    b.qp.post_bind(b.pd.alloc_mw(2), b.pd.reg_mr(64), Access.REMOTE_READ)
    [wc] = b.sent()
    assert (wc.status.name, "MW_BIND" in wc.explain()) == ("MW_BIND_ERR", True)


def test_an_ordinary_region_cannot_be_invalidated_by_its_peer(fabric):
    a, b = pair(fabric)
    b.qp.post_recv()
    a.qp.post_send(invalidate=b.mr.rkey)
    assert statuses(a.sent()) == ["REM_ACCESS_ERR"]


def test_fast_registration_joins_scattered_pages_until_it_is_invalidated(fabric):
    a, b = pair(fabric)
    pages = [bytearray(4096), bytearray(4096)]
    region = b.pd.alloc_mr(2)
    region.map_pages([b.host.dma_map(page).address for page in reversed(pages)])
    b.qp.post_reg_mr(region, EVERYTHING)
    b.sent()
    assert write(a, region.remote(4094)).ok
    assert (pages[1][-2:], pages[0][:2]) == (b"da", b"ta")
    b.qp.post_invalidate(region.rkey)
    assert statuses(b.sent()) == ["SUCCESS"]
    assert write(a, region.remote()).status.name == "REM_ACCESS_ERR"


def test_the_dma_mr_reaches_mapped_bytes_and_nothing_beside_them(fabric):
    a, b = pair(fabric)
    backing = bytearray(16)
    mapping, everything = b.host.dma_map(memoryview(backing)[:6]), b.pd.get_dma_mr(EVERYTHING)
    assert write(a, everything.remote(mapping.address + 2)).ok
    assert "no memory is mapped" in write(a, everything.remote(mapping.address + 3)).explain()
    assert backing == b"\0\0data" + bytes(10)


def test_a_closed_regions_key_does_not_come_back_with_its_table_entry(fabric):
    a, b = (End(fabric.add_host(profile="mthca")) for _ in range(2))
    fabric.connect(a.qp, b.qp)
    access = Access.LOCAL_WRITE | Access.REMOTE_WRITE
    with b.pd.reg_mr(b.memory, access, iova=0) as mr:
        old = mr.remote()
    b.pd.reg_mr(b.memory, access, iova=0)
    assert "out of date" in write(a, old).explain()


def test_device_memory_and_host_memory_mix_in_one_list(fabric):
    a, b = pair(fabric)
    dm = a.ctx.alloc_dm(64)
    dm.write(b"card", 8)
    a.qp.post_write([a.fill(b"host"), a.pd.reg_dm_mr(dm, Access.ZERO_BASED)[8:12]], b.mr.remote())
    a.sent()
    assert b.memory[:8] == b"hostcard"


def test_a_region_at_an_odd_iova_is_translated_page_by_page(fabric):
    a, b = pair(fabric)
    region = b.pd.reg_mr(b.memory, EVERYTHING, iova=2**64 - 20000)
    a.qp.post_write(SGE(*a.fill(pattern(9000))), region.remote(4000))
    a.sent()
    assert b.memory[3999:13001] == bytes([BLANK]) + pattern(9000) + bytes([BLANK])


def test_the_mtt_is_a_buddy_table_that_fragments_and_merges(fabric):
    """16 segments of 8 pages. A region takes a power of two of them, aligned to its size."""
    pd = fabric.add_host(num_mtt=16).open().alloc_pd()

    def register(pages):
        return pd.reg_mr(pages * 4096, iova=0)

    singles = [register(8) for _ in range(16)]
    for mr in singles[::2]:
        mr.close()
    with pytest.raises(hca.ExhaustedError):
        register(9)
    singles[1].close()
    register(9).close()
    with pytest.raises(hca.ExhaustedError):
        register(17)
    for mr in singles:
        mr.close()
    assert register(128).length == 128 * 4096


def test_the_implicit_region_covers_what_is_mapped_and_nothing_else(fabric):
    a, b = pair(fabric)
    mapping = b.qp.device.dma_map(buffer := bytearray(4))
    rkey = b.qp.pd.reg_implicit_mr(Access.ALL).rkey
    assert (write(a, RemoteAddress(mapping.address, rkey)).ok, buffer) == (True, b"data")
    assert not write(a, RemoteAddress(mapping.address + 4096, rkey)).ok
