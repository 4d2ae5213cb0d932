"""Situations that people who write verbs code have reported, with the explanation that would have helped them."""

import errno

import pytest
from transport.rig import REMOTE, End, ends, outcomes, pair, statuses

import hca_emu as hca
from hca_emu import EventType, PhysState, PortState, QPState, QPType, WCOpcode

RETRY_WINDOW = 8 * 4.096e-6 * 2**14


def test_the_rc_mask_on_a_uc_qp_is_refused_by_name(fabric):
    a, b = ends(fabric, QPType.UC)
    with pytest.raises(hca.TransitionError, match="does not take min_rnr_timer and max_dest_rd_atomic") as refusal:
        a.bring_up(b)
    assert (refusal.value.errno, a.qp.state) == (errno.EINVAL, QPState.INIT)


def test_a_missing_attribute_is_named(fabric):
    a, b = ends(fabric)
    a.bring_up(b, until=QPState.INIT)
    with pytest.raises(hca.TransitionError, match="needs min_rnr_timer"):
        a.qp.modify(state=QPState.RTR, av=2, path_mtu=1024, dest_qp_num=5, rq_psn=0, max_dest_rd_atomic=1)
    assert a.qp.query().dest_qp_num == 0


def test_a_write_to_a_peer_in_init_succeeds_late_and_the_qp_remembers_why(fabric):
    a, b = ends(fabric)
    a.bring_up(b)
    b.bring_up(a, until=QPState.INIT)
    a.qp.post_write(b"early", b.mr.remote())
    fabric.call_later(RETRY_WINDOW / 2, b.bring_up, a)
    assert statuses(a.send_cq.wait()) == ["SUCCESS"]
    assert a.qp.status().last_drop == f"QP {b.qp.qp_num:#x} at node1 was in INIT"


def test_a_peer_that_stays_in_init_exhausts_the_retries(fabric):
    a, b = ends(fabric, profile="mlx5")
    a.bring_up(b)
    b.bring_up(a, until=QPState.INIT)
    for wr_id in (1, 2):
        a.qp.post_write(b"early", b.mr.remote(), wr_id=wr_id)
    failed, flushed = a.send_cq.wait(2)
    assert outcomes([failed, flushed]) == [(1, "RETRY_EXC_ERR"), (2, "WR_FLUSH_ERR")]
    assert (failed.vendor_err, fabric.now) == (0x81, pytest.approx(RETRY_WINDOW, rel=0.001))
    assert f"8 attempts were dropped: QP {b.qp.qp_num:#x} at node1 was in INIT" in failed.explain()


def test_with_timeout_0_a_silent_peer_is_a_deadlock_that_says_so(fabric):
    a, b = ends(fabric)
    a.bring_up(b, timeout=0)
    a.qp.post_write(b"early", b.mr.remote())
    with pytest.raises(hca.Deadlock, match="was in RESET"):
        a.send_cq.wait()


@pytest.mark.parametrize("rnr_retry", [0, 6])
def test_rnr_retries_run_out_on_the_receivers_timer_and_spare_the_receiver(fabric, rnr_retry):
    a, b = ends(fabric, profile="mlx5")
    a.bring_up(b, rnr_retry=rnr_retry, min_rnr_timer=1)
    b.bring_up(a, min_rnr_timer=26)
    a.qp.post_send(b"x")
    [wc] = a.send_cq.wait()
    assert (wc.status.name, wc.vendor_err) == ("RNR_RETRY_EXC_ERR", 0x87)
    assert fabric.now == pytest.approx(rnr_retry * 0.08192, abs=1e-4)
    assert (a.qp.state, b.qp.state, a.qp.status().rnr_naks) == (QPState.ERR, QPState.RTS, rnr_retry + 1)
    assert "had no receive posted" in wc.explain()


def test_rnr_retry_7_waits_for_the_receive_and_the_count_shows_the_race(fabric):
    a, b = pair(fabric)
    a.qp.post_send(b"x")
    fabric.sleep(3)
    assert a.send_cq.poll() == []
    b.qp.post_recv(b.mr)
    assert statuses(a.send_cq.wait()) == ["SUCCESS"]
    assert a.qp.status().rnr_naks > 1000


@pytest.mark.parametrize("profile", ["generic", "mlx5"])
def test_unsignalled_sends_fill_the_queue_though_they_have_finished(fabric, profile):
    a, b = ends(fabric, profile=profile, max_send_wr=10)
    fabric.connect(a.qp, b.qp)
    for _ in range(a.qp.cap.max_send_wr):
        a.qp.post_write(b"x", b.mr.remote(), signaled=False)
        fabric.run_until_idle()
    with pytest.raises(hca.PostError, match=f"{a.qp.cap.max_send_wr} finished but unsignalled") as refusal:
        a.qp.post_write(b"x", b.mr.remote())
    assert refusal.value.errno == errno.ENOMEM


def test_one_polled_completion_frees_the_slots_before_it(fabric):
    a, b = ends(fabric, max_send_wr=4)
    fabric.connect(a.qp, b.qp)
    for slot in range(4):
        a.qp.post_write(b"x", b.mr.remote(), signaled=slot == 2)
    fabric.run_until_idle()
    assert a.qp.status().sends_queued == 4
    a.send_cq.poll()
    assert a.qp.status().sends_queued == 1


def test_mlx5_gives_enomem_for_three_more_causes_and_the_message_tells_them_apart(fabric):
    a, b = ends(fabric, profile="mlx5", max_send_sge=1, max_inline_data=16)

    def refusal_of(data):
        with pytest.raises(hca.PostError) as refusal:
            a.qp.post_send(data)
        assert refusal.value.errno == errno.ENOMEM
        return str(refusal.value)

    assert "the QP is in RESET" in refusal_of(b"x")
    fabric.connect(a.qp, b.qp)
    assert "has 2 SGEs" in refusal_of([a.mr[:1], a.mr[:1]])
    assert "max_inline_data is 60" in refusal_of(bytes(61))


def test_an_overrun_cq_keeps_what_fitted_and_breaks_its_qps(fabric):
    a, b = ends(fabric, cqe=4, profile="mlx5")
    fabric.connect(a.qp, b.qp)
    for _ in range(a.send_cq.cqe + 10):
        a.qp.post_write(b"x", b.mr.remote())
    assert statuses(a.sent()) == ["SUCCESS"] * 7
    overrun, fatal = a.ctx.take_async_events()
    assert [(e.type, e.element) for e in (overrun, fatal)] == [
        (EventType.CQ_ERR, a.send_cq),
        (EventType.QP_FATAL, a.qp),
    ]
    assert "overran its 7 entries, and the queues that complete on it have 128 slots" in overrun.explain()


def test_a_completion_between_poll_and_arm_leaves_the_task_asleep_on_it(fabric):
    a, b = pair(fabric)
    b.qp.post_recv(b.mr)
    assert b.recv_cq.poll() == []
    a.qp.post_send(b"x")
    a.sent()
    b.recv_cq.req_notify()
    with pytest.raises(hca.Deadlock, match=r"asleep on CQ \w+ holding 1 completion"):
        b.channel.get_event()


def test_a_datagram_needs_40_bytes_in_front(fabric):
    a, b = pair(fabric, QPType.UD)
    for room in (104, 64):
        b.qp.post_recv(b.mr[:room])
        a.qp.post_send(bytes(64), to=a.to(b))
    fits, short = b.received()
    assert (fits.byte_len, b.memory[40:104]) == (104, bytes(64))
    assert (short.status.name, statuses(a.sent())) == ("LOC_LEN_ERR", ["SUCCESS"] * 2)
    assert "needs payload + 40" in short.explain()


def test_everything_but_sending_works_before_the_sm_comes():
    with hca.Fabric(sm=False) as fabric:
        a, b = ends(fabric)
        port = a.ctx.query_port()
        assert (port.state, port.phys_state, port.lid) == (PortState.INIT, PhysState.LINK_UP, 0)
        a.bring_up(b)
        b.bring_up(a)
        fabric.sm.start(after=0.1)
        a.qp.post_write(b"x", b.mr.remote())
        [wc] = a.send_cq.wait()
        assert wc.status.name == "RETRY_EXC_ERR"
        assert "before the SM has assigned one" in wc.explain()
        assert [kind.name for kind, _ in a.events()] == ["CLIENT_REREGISTER", "LID_CHANGE", "PORT_ACTIVE"]


def test_after_a_long_flap_the_busy_qp_stays_dead_and_the_idle_one_works(fabric):
    a, b = pair(fabric)
    idle = a.new_qp()
    fabric.connect(idle, b.new_qp())
    a.host.link.down()
    a.qp.post_write(b"x", b.mr.remote(), wr_id=1)
    fabric.sleep(2 * RETRY_WINDOW)
    a.host.link.up()
    a.host.port.wait_active()
    a.qp.post_write(b"x", b.mr.remote(), wr_id=2)
    idle.post_write(b"x", b.mr.remote(), wr_id=3)
    completions = a.sent()
    assert outcomes(completions) == [(1, "RETRY_EXC_ERR"), (2, "WR_FLUSH_ERR"), (3, "SUCCESS")]
    assert "failed with RETRY_EXC_ERR: port 1 of node0 was DOWN" in completions[1].explain()
    kinds = [kind for kind, _ in a.events()]
    assert (kinds[0], kinds[-1]) == (EventType.PORT_ERR, EventType.PORT_ACTIVE)


def test_a_short_flap_only_delays_a_send(fabric):
    a, b = pair(fabric)
    a.host.link.down()
    fabric.call_later(RETRY_WINDOW / 2, a.host.link.up)
    a.qp.post_write(b"x", b.mr.remote())
    assert statuses(a.send_cq.wait()) == ["SUCCESS"]


def test_the_inline_limit_can_be_found_by_failing(fabric):
    end = End(fabric.add_host())
    with pytest.raises(OSError, match=r"max_inline_data is 513.*512") as refusal:
        end.new_qp(max_inline_data=513)
    assert refusal.value.errno == errno.EINVAL
    assert end.new_qp(max_inline_data=512).cap.max_inline_data == 512


@pytest.mark.parametrize(("index", "status", "bad_pkeys"), [(0, "RETRY_EXC_ERR", 8), (1, "SUCCESS", 0)])
def test_two_limited_members_cannot_talk(fabric, index, status, bad_pkeys):
    a, b = ends(fabric)
    for end in (a, b):
        end.host.port.set_pkeys([0x7FFF, 0x8001])
    fabric.connect(a.qp, b.qp, pkey_index=index)
    a.qp.post_write(b"x", b.mr.remote())
    [wc] = a.sent()
    assert (wc.status.name, b.ctx.query_port().bad_pkey_count) == (status, bad_pkeys)
    assert wc.ok or wc.explain().count("0x7fff (limited member)") == 2


def test_a_pkey_index_beyond_the_table_is_refused(fabric):
    with pytest.raises(hca.TransitionError, match="pkey_index is 128"):
        End(fabric.add_host()).qp.modify(state=QPState.INIT, pkey_index=128, port_num=1, access=REMOTE)


@pytest.mark.parametrize(("profile", "status"), [("generic", "REM_ACCESS_ERR"), ("mlx5", "SUCCESS")])
def test_an_lkey_sent_as_an_rkey_works_only_by_luck(fabric, profile, status):
    a, b = ends(fabric, profile=profile)
    fabric.connect(a.qp, b.qp)
    a.qp.post_write(b"x", hca.RemoteAddress(b.mr.iova, b.mr.lkey))
    assert statuses(a.sent()) == [status]


def test_code_that_trusts_the_opcode_of_a_failure_is_caught(fabric):
    a, _ = pair(fabric)
    a.qp.post_recv(a.mr, wr_id=5)
    a.qp.modify(state=QPState.ERR)
    [wc] = a.received()
    assert (wc.wr_id, wc.qp_num, wc.opcode) == (5, a.qp.qp_num, WCOpcode.POISONED)
    assert wc.byte_len > len(a.memory)


def test_the_survivor_of_a_dead_peer_runs_out_of_retries(fabric):
    a, b = pair(fabric)
    target = b.mr.remote()
    b.host.process.close()
    a.qp.post_write(b"x", target)
    [wc] = a.sent()
    assert (wc.status.name, "has no QP" in wc.explain()) == ("RETRY_EXC_ERR", True)
