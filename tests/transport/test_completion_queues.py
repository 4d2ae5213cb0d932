import pytest
from transport.rig import End, pair

import hca_emu as hca
from hca_emu import QPState


def wakeups(end):
    count = 0
    while True:
        try:
            end.channel.get_event(timeout=0.01).ack_events()
        except hca.Timeout:
            return count
        count += 1


def deliver(a, b, **options):
    b.qp.post_recv(b.mr)
    a.qp.post_send(b"x", **options)
    a.sent()


def test_arming_gives_one_event(fabric):
    a, b = pair(fabric)
    deliver(a, b)
    assert wakeups(b) == 0
    b.recv_cq.req_notify()
    deliver(a, b)
    deliver(a, b)
    assert wakeups(b) == 1


def test_solicited_only_wakes_for_solicited_messages_and_errors(fabric):
    a, b = pair(fabric)
    b.recv_cq.req_notify(solicited_only=True)
    deliver(a, b)
    assert wakeups(b) == 0
    deliver(a, b, solicited=True)
    assert wakeups(b) == 1
    b.recv_cq.req_notify(solicited_only=True)
    b.qp.post_recv(b.mr)
    b.qp.modify(state=QPState.ERR)
    assert wakeups(b) == 1


def test_a_channel_gives_events_in_the_order_they_came_and_none_of_a_closed_cq(fabric):
    end = End(fabric.add_host())
    cqs = [end.ctx.create_cq(4, channel=end.channel) for _ in range(4)]
    qps = [end.pd.create_qp(hca.QPType.RC, send_cq=cq) for cq in cqs]
    for index in (2, 0, 1, 3):
        cqs[index].req_notify()
        fabric.connect(qps[index], qps[index])
        qps[index].post_write(b"x", end.mr.remote())
        fabric.run_until_idle()
    qps[1].close()
    cqs[1].close()
    assert [end.channel.get_event() for _ in range(3)] == [cqs[2], cqs[0], cqs[3]]
    assert wakeups(end) == 0


def test_a_full_cq_grows_keeps_its_order_and_cannot_shrink_below_its_contents(fabric):
    a, b = (End(fabric.add_host(), cqe=100, max_send_wr=1000) for _ in range(2))
    fabric.connect(a.qp, b.qp)
    for wr_id in range(1000):
        if wr_id == 100:
            fabric.run_until_idle()
            with pytest.raises(OSError, match="holds 100 completions"):
                a.send_cq.resize(99)
            a.send_cq.resize(1000)
        a.qp.post_write(b"x", b.mr.remote(), wr_id=wr_id)
    assert [wc.wr_id for wc in a.sent()] == list(range(1000))
    assert a.events() == []


def test_completions_of_closed_qps_do_not_fill_a_cq(fabric):
    end = End(fabric.add_host(), cqe=4)
    for _ in range(10):
        with end.new_qp() as qp:
            fabric.connect(qp, qp)
            for _ in range(4):
                qp.post_recv(end.mr)
            qp.modify(state=QPState.ERR)
    assert (end.events(), end.received()) == ([], [])


def test_timestamps_are_the_virtual_time_of_each_completion(fabric):
    end = End(fabric.add_host())
    cq = end.ctx.create_cq(4, timestamps=True)
    qp = end.pd.create_qp(hca.QPType.RC, send_cq=cq)
    fabric.connect(qp, qp)
    fabric.sleep(5)
    qp.post_write(b"x", end.mr.remote())
    assert cq.wait()[0].timestamp_ns == fabric.now_ns > 5 * 10**9
