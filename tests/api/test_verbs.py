import pytest
from endpoints import End, connected

import hca_emu as hca
from hca_emu import Access, EventType, QPState, QPType, WCOpcode, WCStatus

OK = WCStatus.SUCCESS
MGID = b"\xff\x12" + bytes(13) + b"\x01"


def written(a, remote, data=b"data"):
    a.qp.post_write(data, remote)
    return a.statuses()[0]


def test_send_gathers_scatters_and_carries_immediate_data(pair):
    a, b = pair
    a.buffer[:6] = b"abcdef"
    b.qp.post_recv([b.mr[10:12], b.mr[0:8]], wr_id=5)
    a.qp.post_send([a.mr[4:6], a.mr[:2]], imm=0xBEEF)
    (wc,) = b.cq.wait()
    assert (wc.wr_id, wc.opcode, wc.byte_len, wc.imm) == (5, WCOpcode.RECV, 4, 0xBEEF)
    assert b.buffer[:12] == b"ab" + bytes(8) + b"ef"


def test_one_sided_operations_act_in_order(pair):
    a, b = pair
    a.qp.post_atomic_write(40, b.mr.remote(8))
    a.qp.post_fetch_add(a.mr[:8], b.mr.remote(8), 2)
    a.qp.post_compare_swap(a.mr[8:16], b.mr.remote(8), 42, 7)
    a.qp.post_read(a.mr[16:24], b.mr.remote(8), fence=True)
    assert a.statuses(4) == [OK] * 4
    assert list(memoryview(a.buffer).cast("Q")[:3]) == [40, 42, 7]


def test_a_send_that_arrived_before_its_peer_stopped_is_not_said_to_have_been_dropped(fabric, pair):
    a, b = pair
    fabric.faults.drop(kind="ack", nth=1)
    b.qp.post_recv(b.mr)
    a.qp.post_send(b"bye")
    assert b.cq.wait()[0].ok
    b.qp.modify(state=QPState.ERR)
    explanation = a.cq.wait()[0].explain()
    assert f"8 attempts went unanswered: QP {b.qp.qp_num:#x} at b was in ERR" in explanation
    assert "may have received this request" in explanation


def test_a_failed_request_and_the_flush_after_it_explain_themselves(fabric, pair):
    a, b = pair
    b.qp.modify(state=QPState.RESET)
    a.qp.post_send(b"1")
    a.qp.post_send(b"2")
    failed, flushed = a.cq.wait(2)
    assert f"8 attempts were dropped: QP {b.qp.qp_num:#x} at b was in RESET" in failed.explain()
    assert "an earlier request failed with RETRY_EXC_ERR" in flushed.explain()
    assert "was in RESET" in a.qp.status().first_error


def test_status_tells_of_a_race_that_a_retry_hid(fabric, pair):
    a, b = pair
    a.qp.post_send(b"x")
    fabric.call_later(0.001, b.qp.post_recv, b.mr)
    assert a.statuses() == [OK]
    assert a.qp.status().rnr_naks == 2
    assert "no receive posted" in a.qp.status().last_drop


def test_read_only_memory_can_be_read_at_a_chosen_iova(pair):
    a, b = pair
    mr = b.pd.reg_mr(b"constant", Access.REMOTE_READ, iova=0xFFC)
    a.qp.post_read(a.mr[:5], hca.RemoteAddress(0xFFF, mr.rkey))
    assert (a.statuses(), a.buffer[:5]) == ([OK], b"stant")


def test_rereg_keeps_the_key_and_a_refused_one_keeps_the_region(pair):
    a, b = pair
    key, fresh = b.mr.rkey, bytearray(4)
    b.mr.rereg(fresh)
    with pytest.raises(hca.Refusal):
        b.mr.rereg(b"read-only")
    assert (b.mr.rkey, written(a, b.mr.remote()), fresh) == (key, OK, b"data")
    b.buffer.clear()
    b.mr.rereg(access=Access.LOCAL_WRITE)
    assert written(a, b.mr.remote()) is WCStatus.REM_ACCESS_ERR


def test_on_demand_memory_takes_no_translation_entries(pair):
    a, b = pair
    before = b.host.device.pools.mtt.used
    mr = b.pd.reg_mr(1 << 20, Access.ALL | Access.ON_DEMAND)
    b.pd.advise_mr([mr[:4096]], write=True)
    assert (written(a, mr.remote(9)), mr.buffer[9:13], b.host.device.pools.mtt.used) == (OK, b"data", before)


@pytest.mark.parametrize("window_type", [1, 2])
def test_a_window_opens_only_its_part_and_holds_its_region(pair, window_type):
    a, b = pair
    window = b.pd.alloc_mw(window_type)
    region = b.pd.reg_mr(64, Access.LOCAL_WRITE | Access.MW_BIND)
    b.qp.post_bind(window, region, Access.REMOTE_WRITE, offset=8, length=4)
    assert (b.statuses(), written(a, window.remote()), region.buffer[8:12]) == ([OK], OK, b"data")
    with pytest.raises(hca.BusyError, match="1 window"):
        region.close()
    assert written(a, window.remote(1)) is WCStatus.REM_ACCESS_ERR
    b.ctx.close()


def test_a_with_block_closes_the_windows_on_its_region(pair):
    _, b = pair
    with b.ctx.alloc_parent_domain(b.pd) as pd:
        window = pd.alloc_mw()
        b.qp.post_bind(window, pd.reg_mr(8, Access.MW_BIND), Access.REMOTE_READ)
        assert b.statuses() == [OK]
    assert window.closed


def test_fast_registration_lasts_until_the_peer_invalidates_it(pair):
    a, b = pair
    memory = b.host.dma_map(bytearray(8192))
    region = b.pd.alloc_mr(2)
    region.map_pages(memory.pages[::-1], iova=0x10000)
    b.qp.post_reg_mr(region, Access.ALL)
    assert (b.statuses(), written(a, region.remote(4094))) == ([OK], OK)
    assert memory.buffer[-2:] + memory.buffer[:2] == b"data"
    b.qp.post_recv()
    a.qp.post_send(invalidate=region.rkey)
    assert (b.cq.wait()[0].invalidated_rkey, a.statuses()) == (region.rkey, [OK])
    assert written(a, region.remote()) is WCStatus.REM_ACCESS_ERR


@pytest.mark.parametrize("profile", ["generic", "mthca", "mthca-tavor", "mthca-sinai"])
def test_remapping_an_fmr_retires_its_old_key(fabric, profile):
    a, b = connected(fabric, profile=profile)
    memory = b.host.dma_map(bytearray(4096))
    fmr = b.pd.alloc_fmr(Access.ALL, max_pages=1, max_maps=2)
    fmr.map(memory.pages, 0)
    old = fmr.remote()
    fmr.map(memory.pages, 0)
    with pytest.raises(hca.Refusal, match="max_maps"):
        fmr.map(memory.pages, 0)
    with pytest.raises(OSError, match="EBUSY"):
        fmr.close()
    assert [written(a, fmr.remote()), written(a, old)] == [OK, WCStatus.REM_ACCESS_ERR]


def test_the_dma_mr_reaches_only_what_is_mapped(pair):
    a, b = pair
    mr = b.pd.get_dma_mr(Access.ALL)
    with b.host.dma_map(bytearray(4)) as memory:
        assert (written(a, mr.remote(memory.address)), memory.buffer) == (OK, b"data")
    assert written(a, mr.remote(memory.address), b"late") is not OK
    assert memory.buffer == b"data"


def test_device_memory_is_addressed_from_zero(pair):
    a, b = pair
    dm = b.ctx.alloc_dm(16)
    dm.write(b"....", 2)
    mr = b.pd.reg_dm_mr(dm, Access.ALL | Access.ZERO_BASED, offset=4)
    assert (written(a, hca.RemoteAddress(0, mr.rkey)), dm.read(2, 6)) == (OK, b"..data")


@pytest.mark.parametrize("with_grh", [False, True])
def test_a_datagram_can_be_answered_from_its_completion(fabric, with_grh):
    a, b = connected(fabric, QPType.UD)
    a.qp.post_recv(a.mr)
    b.qp.post_recv(b.mr)
    ah = a.pd.create_ah(hca.AddressVector(b.host.port.lid, dgid=b.host.port.gid if with_grh else None))
    a.qp.post_send(b"ping", to=ah.remote(b.qp.qp_num, hca.DEFAULT_QKEY), signaled=False)
    (wc,) = b.cq.wait()
    b.qp.post_send(b"pong", to=b.pd.create_ah_from_wc(wc, b.buffer).remote(wc.src_qp, hca.DEFAULT_QKEY))
    assert (hca.WCFlags.GRH in a.cq.wait()[0].flags, a.buffer[40:44]) == (with_grh, b"pong")


def test_multicast_needs_both_an_attach_and_a_join(fabric):
    a, b = connected(fabric, QPType.UD)
    mlid = fabric.sm.join(a.host.port, MGID)
    group = a.pd.create_ah(hca.AddressVector(mlid, dgid=MGID)).remote(hca.MULTICAST_QPN, hca.DEFAULT_QKEY)
    b.qp.attach_mcast(MGID, mlid)
    b.qp.post_recvs([hca.RecvWR(b.mr)] * 3)
    received = []
    for change in (lambda *_: None, fabric.sm.join, fabric.sm.leave):
        change(b.host.port, MGID)
        a.qp.post_send(b"x", to=group)
        fabric.run()
        received.append(len(b.cq.poll()))
    assert received == [0, 1, 0]
    with pytest.raises(hca.BusyError):
        b.qp.close()


def test_an_srq_reports_its_limit_and_its_failure(fabric):
    a, b = End(fabric, "a"), End(fabric, "b")
    srq = b.pd.create_srq(4)
    qp = b.pd.create_qp(QPType.RC, send_cq=b.cq, srq=srq)
    fabric.connect(a.qp, qp)
    srq.post_recvs([hca.RecvWR(b.mr)] * 2)
    srq.arm(2)
    a.qp.post_send(b"x")
    assert (b.statuses(), b.events(), srq.available) == ([OK], [(EventType.SRQ_LIMIT_REACHED, srq)], 1)
    srq.fail()
    assert set(b.events()) == {(EventType.SRQ_ERR, srq), (EventType.QP_FATAL, qp), (EventType.QP_LAST_WQE_REACHED, qp)}


def test_an_xrc_qp_outlives_its_creator_while_another_holds_it(fabric):
    a, b = End(fabric, "a", QPType.XRC_SEND), End(fabric, "b")
    creator = b.host.open()
    target = creator.open_xrcd("file").create_qp()
    fabric.connect(a.qp, target)
    domain = b.ctx.open_xrcd("file", create=False)
    handle = domain.open_qp(target.qp_num)
    creator.close()
    srq = b.pd.create_srq(2, xrcd=domain, cq=b.cq)
    srq.post_recv(b.mr)
    a.qp.post_send(b"xrc", srq_num=srq.number)
    assert (b.statuses(), b.buffer[:3]) == ([OK], b"xrc")
    handle.close()
    with pytest.raises(hca.Refusal, match="no such QP"):
        domain.open_qp(target.qp_num)


def test_a_channel_wakes_only_for_a_completion_after_arming(fabric, pair):
    a, b = pair
    a.qp.post_write(b"x", b.mr.remote())
    fabric.run()
    a.cq.req_notify()
    with pytest.raises(hca.Deadlock, match="holding 1 completion"):
        a.channel.get_event()
    a.qp.post_write(b"x", b.mr.remote())
    assert a.channel.get_event() is a.cq
    a.cq.ack_events()
    with pytest.raises(hca.Refusal):
        a.cq.ack_events()


def test_an_overrun_compares_the_cq_with_its_queues(fabric, pair):
    a, b = pair
    for _ in range(65):
        a.qp.post_write(b"x", b.mr.remote())
    event = a.ctx.get_async_event()
    assert (event.type, event.element) == (EventType.CQ_ERR, a.cq)
    assert "overran its 64 entries, and the queues that complete on it have 256 slots" in event.explain()


def test_timestamps_are_virtual_time(fabric, end):
    cq = end.ctx.create_cq(4, timestamps=True)
    qp = end.pd.create_qp(QPType.RC, send_cq=cq)
    fabric.connect(qp, qp)
    fabric.sleep(3)
    qp.post_write(b"x", end.mr.remote())
    assert cq.wait()[0].timestamp_ns == fabric.now_ns
