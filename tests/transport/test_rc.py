import mmap

import pytest
from transport.rig import BLANK, EVERYTHING, End, ends, outcomes, pair, pattern, statuses

import hca_emu as hca
from hca_emu import SGE, Access, EventType, MigrationState, QPState, QPType, RemoteAddress, WCOpcode

SIZES = [0, 1, 255, 256, 257, 4096, 5000]


@pytest.mark.parametrize("size", SIZES)
def test_a_send_lands_whole_in_the_next_receive(fabric, size):
    a, b = pair(fabric, path_mtu=256)
    b.qp.post_recv(b.mr[8:], wr_id=7)
    a.qp.post_send(a.fill(pattern(size)), wr_id=1, imm=0xC0FFEE)
    [wc] = b.received()
    assert (wc.wr_id, wc.opcode, wc.byte_len, wc.imm, wc.qp_num) == (7, WCOpcode.RECV, size, 0xC0FFEE, b.qp.qp_num)
    assert b.memory == bytes([BLANK]) * 8 + pattern(size) + bytes([BLANK]) * (len(b.memory) - size - 8)
    assert outcomes(a.sent()) == [(1, "SUCCESS")]


@pytest.mark.parametrize("size", SIZES)
def test_a_write_and_a_read_move_data_without_the_target_knowing(fabric, size):
    a, b = pair(fabric, path_mtu=256)
    a.qp.post_write(a.fill(pattern(size)), b.mr.remote(3))
    a.qp.post_read(a.mr[8000 : 8000 + size], b.mr.remote(3))
    assert [(wc.opcode, wc.ok) for wc in a.sent()] == [(WCOpcode.RDMA_WRITE, True), (WCOpcode.RDMA_READ, True)]
    assert b.memory[3 : 3 + size] == a.memory[8000 : 8000 + size] == pattern(size)
    assert b.received() == []


def test_a_write_with_immediate_uses_up_a_receive_and_leaves_its_buffer_alone(fabric):
    a, b = pair(fabric)
    b.qp.post_recv(b.mr[4096:4100])
    a.qp.post_write(a.fill(pattern(100)), b.mr.remote(), imm=5)
    [wc] = b.received()
    assert (wc.opcode, wc.byte_len, wc.imm) == (WCOpcode.RECV_RDMA_WITH_IMM, 100, 5)
    assert b.memory[4096:4100] == bytes([BLANK]) * 4


def test_inline_data_is_copied_at_the_post_and_registered_memory_later(fabric):
    a, b = pair(fabric)
    inline = bytearray(b"old")
    a.qp.post_write(inline, b.mr.remote(0))
    a.qp.post_write(a.fill(b"old"), b.mr.remote(3))
    inline[:] = a.memory[:3] = b"new"
    a.sent()
    assert b.memory[:6] == b"oldnew"


def test_the_key_of_an_empty_write_is_not_checked(fabric):
    a, _ = pair(fabric)
    a.qp.post_write(None, RemoteAddress(0, 0xBAD))
    assert statuses(a.sent()) == ["SUCCESS"]


def test_psns_wrap_within_a_message(fabric):
    a, b = pair(fabric, sq_psn=0xFFFFFE, path_mtu=1024)
    b.qp.post_recv(b.mr)
    a.qp.post_send(a.fill(pattern(5000)))
    assert statuses(a.sent()) == ["SUCCESS"]
    assert a.qp.query().sq_psn == b.qp.query().rq_psn == 3


@pytest.mark.parametrize("verb", ["post_write", "post_read"])
def test_a_message_of_2_gib_arrives_at_the_smallest_mtu_and_a_byte_more_is_refused(fabric, verb):
    """Its 2^23 packets are half of all PSNs. Both sides repeat one page, so that this takes no memory."""
    a, b = pair(fabric, path_mtu=256)
    pages, regions = [bytearray(pattern(1 << 20, seed)) for seed in (1, 2)], []
    for end, page in zip((a, b), pages, strict=True):
        mapping = end.host.dma_map(page)
        regions.append(end.pd.alloc_fmr(EVERYTHING, max_pages=2049, page_shift=20))
        regions[-1].map([mapping.address] * 2049, 0)
    getattr(a.qp, verb)(regions[0][: 1 << 31], regions[1].remote())
    getattr(a.qp, verb)(regions[0][: (1 << 31) + 1], regions[1].remote())
    assert statuses(a.sent()) == ["SUCCESS", "LOC_LEN_ERR"]
    assert pages[0] == pages[1]
    assert b.qp.query().rq_psn == 1 << 23


def test_a_message_of_many_megabytes_is_gathered_and_scattered(fabric):
    a, b = pair(fabric)
    data, size = pattern(9_000_001), 9_000_001
    source, target = a.pd.reg_mr(bytearray(data)), b.pd.reg_mr(mmap.mmap(-1, size))
    b.qp.post_recv([target[:5], target[5:7_000_000], target[7_000_000:]])
    a.qp.post_send([source[:4_500_000], source[4_500_000:]])
    assert [wc.byte_len for wc in b.received()] == [size]
    assert target.buffer[:] == data


def test_atomics_return_the_old_value(fabric):
    a, b = pair(fabric)
    b.fill((40).to_bytes(8, "little"))
    a.qp.post_fetch_add(a.mr[0:8], b.mr.remote(), 2)
    a.qp.post_compare_swap(a.mr[8:16], b.mr.remote(), 41, 1)
    a.qp.post_compare_swap(a.mr[16:24], b.mr.remote(), 42, 7)
    a.qp.post_atomic_write(9, b.mr.remote(8))
    assert statuses(a.sent()) == ["SUCCESS"] * 4
    assert list(memoryview(a.memory)[:24].cast("Q")) == [40, 42, 42]
    assert list(memoryview(b.memory)[:16].cast("Q")) == [7, 9]


def test_a_duplicated_atomic_is_executed_once(fabric):
    a, b = pair(fabric)
    b.fill(bytes(8))
    fabric.impair(duplication=1)
    for slot in range(0, 80, 8):
        a.qp.post_fetch_add(a.mr[slot : slot + 8], b.mr.remote(), 1)
    assert statuses(a.sent()) == ["SUCCESS"] * 10
    assert list(memoryview(a.memory)[:80].cast("Q")) == list(range(10))
    assert b.memory[0] == 10
    assert b.qp.status().duplicates_received == 10


@pytest.mark.parametrize(("fence", "seen"), [(False, b"new"), (True, b"old")])
def test_only_a_fence_keeps_a_write_from_overtaking_a_read(fabric, fence, seen):
    a, b = pair(fabric)
    b.fill(b"old")
    a.qp.post_read(a.mr[:3], b.mr.remote())
    a.qp.post_write(b"new", b.mr.remote(), fence=fence)
    a.sent()
    assert a.memory[:3] == seen


@pytest.mark.parametrize(("depth", "last"), [(2, "SUCCESS"), (3, "REM_INV_REQ_ERR")])
def test_more_reads_in_flight_than_the_responder_allows_fail(fabric, depth, last):
    a, b = ends(fabric)
    a.bring_up(b, max_rd_atomic=depth)
    b.bring_up(a, max_dest_rd_atomic=2)
    for _ in range(3):
        a.qp.post_read(a.mr[:8], b.mr.remote())
    completions = a.sent()
    assert statuses(completions) == ["SUCCESS", "SUCCESS", last]
    assert completions[2].ok or "max_dest_rd_atomic is 2" in completions[2].explain()


def stale(b):
    with b.pd.reg_mr(b.memory, EVERYTHING) as mr:
        return mr.remote()


@pytest.mark.parametrize(
    ("target", "said"),
    [
        (stale, "has no region with the rkey"),
        (lambda b: b.mr.remote(-1), "offset -1"),
        (lambda b: b.mr.remote(len(b.memory) - 7), "16384 bytes long"),
        (lambda b: b.pd.reg_mr(b.memory, Access.LOCAL_WRITE).remote(), "needs REMOTE_WRITE"),
        (lambda b: b.ctx.alloc_pd().reg_mr(b.memory, EVERYTHING).remote(), "belongs to PD"),
        (lambda b: RemoteAddress(b.mr.iova, b.mr.lkey), "is the region's lkey"),
    ],
)
def test_a_write_that_its_key_forbids_breaks_both_ends_and_touches_nothing(fabric, target, said):
    a, b = pair(fabric)
    b.qp.post_recv(b.mr, wr_id=9)
    a.qp.post_write(bytes(8), target(b), wr_id=1, signaled=False)
    a.qp.post_write(bytes(8), b.mr.remote(), wr_id=2, signaled=False)
    failed, flushed = a.sent()
    assert outcomes([failed, flushed]) == [(1, "REM_ACCESS_ERR"), (2, "WR_FLUSH_ERR")]
    assert said in failed.explain()
    assert said in flushed.explain()
    assert outcomes(b.received()) == [(9, "WR_FLUSH_ERR")]
    assert b.events() == [(EventType.QP_ACCESS_ERR, b.qp)]
    assert (a.qp.state, b.qp.state, b.untouched) == (QPState.ERR, QPState.ERR, True)


def test_a_bad_lkey_fails_in_its_turn_and_spares_the_peer(fabric):
    a, b = pair(fabric)
    for wr_id, sge in enumerate([a.mr[:8], SGE(a.mr.iova, 8, 0xBAD00), a.mr[:8]]):
        a.qp.post_write(sge, b.mr.remote(), wr_id=wr_id)
    assert outcomes(a.sent()) == [(0, "SUCCESS"), (1, "LOC_PROT_ERR"), (2, "WR_FLUSH_ERR")]
    assert b.qp.state is QPState.RTS


def test_a_region_closed_before_its_retry_fails_the_send(fabric):
    a, b = pair(fabric)
    a.qp.post_send(a.mr[:8])
    fabric.sleep(0.01)
    a.mr.close()
    b.qp.post_recv(b.mr)
    assert statuses(a.send_cq.wait()) == ["LOC_PROT_ERR"]
    assert b.received() == []


@pytest.mark.parametrize(
    ("receive", "at_sender", "at_receiver"),
    [
        (lambda b: b.mr[:63], "REM_INV_REQ_ERR", "LOC_LEN_ERR"),
        (lambda b: b.pd.reg_mr(b.memory, Access.NONE), "REM_OP_ERR", "LOC_PROT_ERR"),
    ],
)
def test_an_unfit_receive_fails_at_both_ends(fabric, receive, at_sender, at_receiver):
    a, b = pair(fabric)
    b.qp.post_recv(receive(b), wr_id=1)
    b.qp.post_recv(b.mr, wr_id=2)
    a.qp.post_send(bytes(64))
    assert statuses(a.sent()) == [at_sender]
    assert outcomes(b.received()) == [(1, at_receiver), (2, "WR_FLUSH_ERR")]
    assert b.untouched


def test_a_misaligned_atomic_is_an_invalid_request(fabric):
    a, b = pair(fabric)
    a.qp.post_fetch_add(a.mr[:8], b.mr.remote(4), 1)
    assert statuses(a.sent()) == ["REM_INV_REQ_ERR"]
    assert (b.events(), b.untouched) == ([(EventType.QP_REQ_ERR, b.qp)], True)


@pytest.mark.parametrize(
    ("at_a", "at_b", "status", "said"),
    [
        ({"sq_psn": 150}, {}, "RETRY_EXC_ERR", "had PSN 150"),
        ({"sq_psn": 50}, {}, "RETRY_EXC_ERR", "took for a duplicate"),
        ({"dest_qp_num": 0x999}, {}, "RETRY_EXC_ERR", "has no QP 0x999"),
        ({}, {"dest_qp_num": 0x999}, "RETRY_EXC_ERR", "sends its answers to QP 0x999"),
        ({"av": 77}, {}, "RETRY_EXC_ERR", "no route to LID 77"),
        ({}, {"av": 77}, "RETRY_EXC_ERR", "is connected to LID 77"),
        ({"path_mtu": 2048}, {}, "REM_INV_REQ_ERR", "path MTU is 2048"),
        ({}, {"access": 0}, "REM_INV_REQ_ERR", "needs REMOTE_WRITE"),
    ],
)
def test_a_mistake_in_connecting_is_named(fabric, at_a, at_b, status, said):
    a, b = ends(fabric)
    a.bring_up(b, **at_a)
    b.bring_up(a, **at_b)
    a.qp.post_write(a.mr[:5000], b.mr.remote())
    [wc] = a.sent()
    assert wc.status.name == status
    assert said in wc.explain()


def test_moving_to_err_flushes_both_queues_in_order_and_whatever_is_posted_later(fabric):
    a, _ = pair(fabric)
    for wr_id in range(3):
        a.qp.post_send(b"x", wr_id=wr_id, signaled=False)
        a.qp.post_recv(a.mr, wr_id=wr_id)
    fabric.sleep(0.01)
    a.qp.modify(state=QPState.ERR)
    a.qp.post_send(b"x", wr_id=3)
    a.qp.post_recv(a.mr, wr_id=3)
    assert outcomes(a.sent()) == outcomes(a.received()) == [(wr_id, "WR_FLUSH_ERR") for wr_id in range(4)]


def test_a_reset_forgets_receives_and_completions_but_not_delivered_data(fabric):
    a, b = pair(fabric)
    b.qp.post_recv(b.mr, wr_id=1)
    b.qp.post_recv(b.mr, wr_id=2)
    a.qp.post_send(b"first")
    a.sent()
    for end in (a, b):
        end.qp.modify(state=QPState.RESET)
    fabric.connect(a.qp, b.qp)
    b.qp.post_recv(b.mr[5:], wr_id=3)
    a.qp.post_send(b"second")
    assert outcomes(b.received()) == [(3, "SUCCESS")]
    assert b.memory[:11] == b"firstsecond"


def test_the_first_packet_in_rtr_raises_comm_est_once(fabric):
    a, b = ends(fabric)
    a.bring_up(b)
    b.bring_up(a, until=QPState.RTR)
    for _ in range(2):
        a.qp.post_write(b"x", b.mr.remote())
    assert b.events() == [(EventType.COMM_EST, b.qp)]


def test_sqd_finishes_what_has_begun_and_holds_the_rest(fabric):
    a, b = pair(fabric)
    a.qp.post_send(b"begun", wr_id=1)
    fabric.sleep(0.001)
    a.qp.modify(state=QPState.SQD, en_sqd_async_notify=True)
    a.qp.post_write(b"held", b.mr.remote(8), wr_id=2)
    assert a.qp.query().sq_draining
    with pytest.raises(hca.TransitionError, match="still draining"):
        a.qp.modify(state=QPState.RTS)
    b.qp.post_recv(b.mr[:8])
    assert outcomes(a.send_cq.wait()) == [(1, "SUCCESS")]
    assert (a.events(), a.sent(), b.memory[8]) == ([(EventType.SQ_DRAINED, a.qp)], [], BLANK)
    a.qp.modify(state=QPState.RTS)
    assert outcomes(a.sent()) == [(2, "SUCCESS")]


@pytest.mark.parametrize(("peer_port", "event"), [(2, EventType.PATH_MIG), (1, EventType.PATH_MIG_ERR)])
def test_an_armed_qp_migrates_when_its_retries_run_out(fabric, peer_port, event):
    a, b = (End(fabric.add_host(phys_port_cnt=2)) for _ in range(2))
    fabric.connect(a.qp, b.qp)
    for end, peer, port in ((a, b, 2), (b, a, peer_port)):
        path = hca.AlternatePath(hca.AddressVector(peer.host.device.port(port).lid, port_num=2))
        end.qp.modify(alt_path=path, path_mig_state=MigrationState.REARM)
    a.host.link.down()
    a.qp.post_write(b"moved", b.mr.remote())
    assert statuses(a.sent()) == ["SUCCESS" if event is EventType.PATH_MIG else "RETRY_EXC_ERR"]
    assert (EventType.PATH_MIG, a.qp) in a.events()
    assert set(b.events()) == {(event, b.qp)}


def test_a_qp_can_be_connected_to_itself(fabric):
    a = End(fabric.add_host())
    fabric.connect(a.qp, a.qp)
    a.qp.post_recv(a.mr[8:])
    a.qp.post_send(a.fill(b"loop"))
    assert statuses(a.sent() + a.received()) == ["SUCCESS"] * 2
    assert a.memory[8:12] == b"loop"


def test_qps_of_different_types_cannot_talk(fabric):
    a, b = End(fabric.add_host()), End(fabric.add_host(), QPType.UD)
    a.bring_up(b)
    a.qp.post_send(b"x")
    assert "the sender is RC" in a.sent()[0].explain()
