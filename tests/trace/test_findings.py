"""Each mistake has a correct twin. A line that ends in `# here` is where the finding must point."""

import warnings

import pytest
from endpoints import End, connected
from pyverbs_endpoint import connected_pair

import hca_emu as hca
from hca_emu import QPState

pytest_plugins = ["pytester"]


def buffer_changed(fabric, wrong):
    a, b = connected(fabric)
    a.qp.post_write(a.mr, b.mr.remote())  # here
    if not wrong:
        a.cq.wait()
    a.buffer[-1] = 1
    fabric.run_until_idle()


def buffer_changed__after_it_was_read(fabric, wrong):
    a, b = connected(fabric)
    a.qp.post_write(a.mr[:8], b.mr.remote())  # here
    fabric.run_until_idle()
    a.buffer[7 if wrong else 8] = 1
    a.cq.wait()


def buffer_changed__unless_a_reply_came(fabric, wrong):
    a, b = connected(fabric)
    a.qp.post_write(a.mr[:8], b.mr.remote())  # here
    fabric.run_until_idle()
    if not wrong:
        b.qp.post_write(b"reply", a.mr.remote())
        b.cq.wait()
    a.buffer[7] = 1
    a.cq.wait()


def buffer_changed__unless_a_reply_came_on_another_qp(fabric, wrong):
    a, b = connected(fabric)
    back = b.pd.create_qp(hca.QPType.RC, send_cq=b.cq)
    fabric.connect(back, a.pd.create_qp(hca.QPType.RC, send_cq=a.cq))
    a.qp.post_write(a.mr[:8], b.mr.remote())  # here
    fabric.run_until_idle()
    if not wrong:
        back.post_write(b"reply", a.mr.remote(64))
        b.cq.wait()
    a.buffer[7] = 1
    a.cq.wait()


def buffer_changed__unless_a_read_on_another_qp_saw_it_arrive(fabric, wrong):
    a, b = connected(fabric)
    cq = a.ctx.create_cq(1)
    reader = a.pd.create_qp(hca.QPType.RC, send_cq=cq)
    fabric.connect(reader, b.pd.create_qp(hca.QPType.RC, send_cq=b.cq))
    a.qp.post_write(a.mr[:8], b.mr.remote())  # here
    fabric.run_until_idle()
    if not wrong:
        reader.post_read(a.mr[64:72], b.mr.remote())
        cq.wait()
    a.buffer[7] = 1
    a.cq.wait()


def buffer_changed__before_a_later_completion(fabric, wrong):
    a, b = connected(fabric)
    a.qp.post_write(a.mr[:8], b.mr.remote(), signaled=False)  # here
    a.qp.post_write(a.mr[8:16], b.mr.remote())
    fabric.run_until_idle()
    if not wrong:
        a.cq.wait()
    a.buffer[0] = 1
    a.cq.poll()


def buffer_changed__and_sent_again_with_no_poll(fabric, wrong):
    a, b = connected(fabric)
    a.qp.post_write(a.mr[:8], b.mr.remote())  # here
    fabric.run_until_idle()
    a.buffer[0 if wrong else 8] = 1
    a.qp.post_write(a.mr[4:12], b.mr.remote())
    fabric.run_until_idle()


def buffer_changed__unless_fenced(fabric, wrong):
    a, b = connected(fabric)
    b.buffer[0] = 1
    a.qp.post_read(a.mr[:8], b.mr.remote())
    a.qp.post_write(a.mr[:8], b.mr.remote(8), fence=not wrong)  # here
    a.cq.wait(2)


def buffer_deregistered(fabric, wrong):
    a, b = connected(fabric)
    a.qp.post_write(a.mr, b.mr.remote())
    if not wrong:
        a.cq.wait()
    a.mr.close()  # here


def buffer_deregistered__under_a_receive(fabric, wrong):
    a, b = connected(fabric)
    b.qp.post_recv(b.mr)
    b.mr.close()  # here
    if wrong:
        a.qp.post_send(b"x")
        a.cq.wait()
    b.qp.close()


def send_before_rtr(fabric, wrong):
    a, b = connected(fabric)
    if not wrong:
        a.qp.post_write(b"x", b.mr.remote())
        a.cq.wait()
    b.qp.modify(state=QPState.RESET)
    a.qp.post_write(b"x", b.mr.remote())  # here
    a.cq.wait()


def lid_unassigned(fabric, wrong):
    fabric.sm.start(after=5)
    end = End(fabric, "a")
    lid = end.ctx.query_port().lid
    end.host.port.wait_active()
    end.pd.create_ah(lid if wrong else end.ctx.query_port().lid)  # here


def told_its_lid_too_early(fabric, qp_type):
    fabric.sm.start(after=5)
    a, b = End(fabric, "a", qp_type), End(fabric, "b", qp_type)
    lid = b.ctx.query_port().lid
    fabric.sleep(3600)
    rights = {"qkey": 1} if qp_type is hca.QPType.UD else {"access": 0}
    a.qp.modify(state=QPState.INIT, port_num=1, pkey_index=0, **rights)
    return a, b, lid


def lid_unassigned__by_the_peer(fabric, wrong):
    a, b, lid = told_its_lid_too_early(fabric, hca.QPType.UC)
    path = {"av": lid if wrong else b.host.port.lid, "dest_qp_num": b.qp.qp_num}
    a.qp.modify(state=QPState.RTR, path_mtu=1024, rq_psn=0, **path)  # here


def lid_unassigned__by_a_datagrams_receiver(fabric, wrong):
    a, b, lid = told_its_lid_too_early(fabric, hca.QPType.UD)
    a.qp.modify(state=QPState.RTR)
    a.qp.modify(state=QPState.RTS, sq_psn=0)
    ah = a.pd.create_ah(lid if wrong else b.host.port.lid)
    a.qp.post_send(b"x", to=ah.remote(b.qp.qp_num, 1))  # here
    fabric.run_until_idle()


def lid_stale(fabric, wrong):
    a, b = connected(fabric, hca.QPType.UD)
    ah = a.pd.create_ah(b.host.port.lid)
    fabric.sm.set_lid(b.host.port, 77)
    fabric.run_until_idle()
    ah = ah if wrong else a.pd.create_ah(b.host.port.lid)
    a.qp.post_send(b"x", to=ah.remote(b.qp.qp_num, hca.DEFAULT_QKEY))  # here
    a.cq.wait()


def connect_by_hand(ends, **mine):
    for end, peer in (ends, ends[::-1]):
        chosen = {"path_mtu": 1024, "sq_psn": 5, "max_rd_atomic": 2} | (mine if end is ends[1] else {})
        path = {"av": peer.host.port.lid, "dest_qp_num": peer.qp.qp_num, "rq_psn": 5, "min_rnr_timer": 1}
        end.qp.modify(state=QPState.RESET)
        end.qp.modify(state=QPState.INIT, port_num=1, pkey_index=0, access=0)
        end.qp.modify(state=QPState.RTR, path_mtu=chosen.pop("path_mtu"), max_dest_rd_atomic=2, **path)  # here
        end.qp.modify(state=QPState.RTS, timeout=14, retry_cnt=7, rnr_retry=7, **chosen)  # here


# Each reconnects, so that for a moment one end has its new settings and the other its old.
def mtu_mismatch(fabric, wrong):
    connect_by_hand(connected(fabric), path_mtu=512 if wrong else 1024)


def psn_mismatch(fabric, wrong):
    connect_by_hand(connected(fabric), sq_psn=6 if wrong else 5 + (1 << 24))


def read_depth_mismatch(fabric, wrong):
    connect_by_hand(connected(fabric), max_rd_atomic=3 if wrong else 1)


def cq_too_small(fabric, wrong):
    end = End(fabric, "a")
    cq = end.ctx.create_cq(8)  # here
    for receives in (4, 4, wrong):
        qp = end.pd.create_qp(hca.QPType.RC, send_cq=cq, max_recv_wr=100)
        qp.modify(state=QPState.INIT, port_num=1, pkey_index=0, access=0)
        qp.post_recvs([hca.RecvWR()] * receives)


def asleep_on_cq(fabric, wrong):
    a, b = connected(fabric)

    def poll_for_the_sleeper():
        fabric.sleep(5)
        a.cq.wait(2)

    a.qp.post_write(b"x", b.mr.remote())
    fabric.run_until_idle()
    a.cq.req_notify()
    fabric.call_later(1, a.qp.post_write, b"x", b.mr.remote())
    if not wrong:
        fabric.spawn(poll_for_the_sleeper)
    a.channel.get_event().ack_events()  # here
    if wrong:
        a.cq.wait()
    fabric.run()


def events_unacknowledged(fabric, wrong):
    a, b = connected(fabric)
    cq = a.ctx.create_cq(4, channel=a.channel)  # here
    qp = a.pd.create_qp(hca.QPType.RC, send_cq=cq)
    fabric.connect(qp, b.pd.create_qp(hca.QPType.RC, send_cq=b.cq))
    cq.req_notify()
    qp.post_write(None, b.mr.remote())
    a.channel.get_event().ack_events(0 if wrong else 1)


CASES = [
    buffer_changed,
    buffer_changed__after_it_was_read,
    buffer_changed__unless_a_reply_came,
    buffer_changed__unless_a_reply_came_on_another_qp,
    buffer_changed__unless_a_read_on_another_qp_saw_it_arrive,
    buffer_changed__before_a_later_completion,
    buffer_changed__and_sent_again_with_no_poll,
    buffer_changed__unless_fenced,
    buffer_deregistered,
    buffer_deregistered__under_a_receive,
    send_before_rtr,
    lid_unassigned,
    lid_unassigned__by_the_peer,
    lid_unassigned__by_a_datagrams_receiver,
    lid_stale,
    mtu_mismatch,
    psn_mismatch,
    read_depth_mismatch,
    cq_too_small,
    asleep_on_cq,
    events_unacknowledged,
]


@pytest.mark.parametrize("case", CASES)
def test_a_mistake_is_found_at_its_line_and_its_twin_is_not(case):
    name = case.__name__.partition("__")[0].replace("_", "-")
    with pytest.warns(hca.FindingWarning, match=name), hca.Fabric() as fabric:
        case(fabric, wrong=True)
    [finding] = fabric.findings
    assert finding.name == name
    assert finding.place.source.endswith("# here")
    with pytest.raises(hca.FindingsError, match=name), hca.Fabric(strict=True) as fabric:
        case(fabric, wrong=True)
    with hca.Fabric(strict=True, silence=name) as fabric:
        case(fabric, wrong=True)
    with hca.Fabric(strict=True) as fabric:
        case(fabric, wrong=False)


def test_one_host_is_not_blamed_for_anothers_early_read_of_its_lid():
    with hca.Fabric(strict=True) as fabric:
        fabric.sm.start(after=5)
        bystander, a, b = (End(fabric, name, hca.QPType.UC) for name in ("bystander", "a", "b"))
        assert bystander.ctx.query_port().lid == 0
        fabric.sleep(3600)
        a.pd.create_ah(0)
        a.qp.modify(state=QPState.INIT, port_num=1, pkey_index=0, access=0)
        a.qp.modify(state=QPState.RTR, av=0, dest_qp_num=b.qp.qp_num, path_mtu=1024, rq_psn=0)
        assert list(fabric.findings) == []


def test_strict_looks_at_every_byte_of_every_send():
    with hca.Fabric(strict=True) as fabric:
        a, b = connected(fabric)
        for last in [False] * 300 + [True]:
            a.qp.post_write(a.mr, b.mr.remote())
            a.buffer[4000] = last
            a.cq.wait()
        assert [finding.name for finding in fabric.findings] == ["buffer-changed"]
        fabric.findings.clear()


def test_pyverbs_code_in_virtual_time_gets_its_line(fabric):
    sender, receiver = connected_pair(fabric)
    receiver.post_recv()
    sender.post_send(b"one")
    sender.mr.write(b"two", 3)
    fabric.run_until_idle()
    [finding] = fabric.findings
    assert (finding.name, "post_send" in finding.place.source) == ("buffer-changed", True)
    assert fabric.trace.of(hca.events.FindingReported)[0].name == "buffer-changed"


@pytest.mark.filterwarnings("default::hca_emu.FindingWarning")
def test_a_region_that_goes_with_a_tests_variables_is_not_blamed_on_pytest(pytester):
    pytester.makepyfile("""
        from pyverbs_endpoint import connected_pair

        def test_it(fabric):
            a, b = connected_pair(fabric)
            a.post_send(b"never polled")
    """)
    result = pytester.runpytest_inprocess()
    result.stdout.fnmatch_lines(["*buffer-deregistered*as the test returned*", "*At: *pyverbs_endpoint.py:*QP(*"])


def test_a_filter_that_makes_errors_of_warnings_is_not_strictness():
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("error")
        with hca.Fabric() as fabric:
            buffer_changed(fabric, wrong=True)
    assert [warning.category for warning in shown] == [hca.FindingWarning]


def test_an_unknown_name_is_refused():
    with pytest.raises(ValueError, match=r"no finding 'bufer-changed'.*buffer-changed"):
        hca.Fabric(silence=["cq_too_small, Bufer-Changed"])


@pytest.mark.filterwarnings("default::hca_emu.FindingWarning")
def test_pytest_fails_a_test_only_when_asked(pytester):
    pytester.makepyfile("""
        import pytest

        def test_plain(rc_pair):
            a, b = rc_pair.client, rc_pair.server
            a.qp.post_write(a.mr, b.mr.remote())
            a.buffer[0] = 1
            a.cq.wait()

        @pytest.mark.hca_strict
        def test_marked(rc_pair):
            test_plain(rc_pair)

        @pytest.mark.hca_strict(silence="buffer-changed")
        def test_silenced(rc_pair):
            test_plain(rc_pair)
    """)
    result = pytester.runpytest_inprocess()
    result.assert_outcomes(passed=2, failed=1)
    result.stdout.fnmatch_lines(["*FindingWarning: buffer-changed*"])
    pytester.runpytest_inprocess("--hca-strict").assert_outcomes(passed=1, failed=2)
    pytester.runpytest_inprocess("--hca-strict", "-o", "hca_silence=all").assert_outcomes(passed=3)
