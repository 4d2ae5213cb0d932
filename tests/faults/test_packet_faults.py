import pytest
from transport.rig import BLANK, End, ends, outcomes, pair, pattern, statuses

import hca_emu as hca
from hca_emu import EventType, PortState, QPState, QPType
from hca_emu.faults import UnfiredFault


def write(a, b, size=8):
    a.qp.post_write(a.fill(pattern(size)), b.mr.remote())
    [wc] = a.sent()
    return wc


def landed(end):
    return len(end.memory.rstrip(bytes([BLANK])))


@pytest.mark.parametrize("nth", range(1, 11))
def test_rc_recovers_from_the_loss_of_any_one_packet_or_ack(fabric, nth):
    a, b = pair(fabric, path_mtu=1024)
    fault = fabric.faults.drop(nth=nth)
    assert write(a, b, 5000).ok
    assert (fault.fired, b.memory[:5000]) == (1, pattern(5000))


def test_a_request_that_a_fault_starves_names_it(fabric):
    a, b = pair(fabric)
    fabric.faults.drop(kind="ack", src=b.host)
    assert "8 attempts went unanswered: the fault `drop kind=ack src=node1` dropped it" in write(a, b).explain()
    assert landed(b) == 8


def test_after_and_times_choose_a_stretch_of_packets(fabric):
    a, b = pair(fabric, QPType.UD)
    fabric.faults.drop(after=2, times=3)
    for number in range(7):
        b.qp.post_recv(b.mr)
        a.qp.post_send(imm=number, to=a.to(b))
    assert [wc.imm for wc in b.received()] == [0, 1, 5, 6]


def test_a_predicate_sees_each_packet_and_only_its_matches_count(fabric):
    a, b = pair(fabric, QPType.UD)
    fabric.faults.drop(when=lambda packet: packet.payload == b"odd" and packet.src is a.host, nth=2)
    for number in range(6):
        b.qp.post_recv(b.mr)
        a.qp.post_send(b"odd" if number % 2 else b"even", imm=number, to=a.to(b))
    assert [wc.imm for wc in b.received()] == [0, 1, 2, 4, 5]


def test_a_fault_acts_only_between_its_times(fabric):
    a, b = pair(fabric, QPType.UD)
    fabric.faults.drop(at=1.5, until=3.5)
    for second in range(5):
        b.qp.post_recv(b.mr)
        a.qp.post_send(imm=second, to=a.to(b))
        fabric.sleep(1)
    assert [wc.imm for wc in b.received()] == [0, 1, 4]


def test_a_delayed_datagram_is_overtaken_and_a_duplicate_comes_twice(fabric):
    a, b = pair(fabric, QPType.UD)
    fabric.faults.delay(0.5, nth=1)
    fabric.faults.duplicate(nth=1)
    for _ in range(3):
        b.qp.post_recv(b.mr)
    for number in range(2):
        a.qp.post_send(imm=number, to=a.to(b))
    assert [wc.imm for wc in b.received()] == [1, 1, 0]


def test_corruption_is_caught_by_the_crc_unless_it_is_undetected(fabric):
    a, b = pair(fabric)
    with fabric.faults.corrupt(kind="write", nth=1):
        assert write(a, b).ok
    assert (b.memory[:8], "failed its CRC check" in a.qp.status().last_drop) == (pattern(8), True)
    with fabric.faults.corrupt(undetected=True):
        assert write(a, b).ok
    assert (int.from_bytes(b.memory[:8]) ^ int.from_bytes(pattern(8))).bit_count() == 1


def test_held_packets_wait_in_order_until_they_are_released(fabric):
    a, b = pair(fabric, timeout=0)
    hold = fabric.faults.hold(kind="send")
    for data in (b"one", b"two", b"three"):
        b.qp.post_recv(b.mr)
        a.qp.post_send(data)
    assert [packet.payload for packet in hold.wait(3)] == [b"one", b"two", b"three"]
    hold.release(1)
    assert [wc.byte_len for wc in b.received()] == [3]
    hold.release()
    assert (statuses(a.sent()), len(b.received())) == (["SUCCESS"] * 3, 2)


def test_mads_are_matched_by_class_attribute_and_method(fabric):
    a, b = pair(fabric, QPType.GSI)
    fault = fabric.faults.drop(mad="cm.rtu", method="Send")
    for mad_class, attribute in ((7, 0x13), (7, 0x14), (3, 0x14)):
        b.qp.post_recv(b.mr)
        a.qp.post_send(bytes([1, mad_class, 2, 3, *bytes(13), attribute, *bytes(6)]), to=a.to(b, 0x8001_0000))
    assert (len(b.received()), fault.fired) == (2, 1)


def test_a_one_way_partition_spares_the_other_way_and_other_hosts(fabric):
    a, b, c = everyone = [End(fabric.add_host(), QPType.UD) for _ in range(3)]
    fabric.faults.partition(a.host, "node1", one_way=True)
    for end in everyone:
        fabric.connect(end.qp, end.qp)
        end.qp.post_recv(end.mr)
    for sender, receiver in ((a, b), (b, a), (a, c)):
        sender.qp.post_send(b"x", to=sender.to(receiver))
    assert [len(end.received()) for end in everyone] == [1, 0, 1]


def test_a_fault_can_be_kept_to_one_program_or_qp(fabric):
    a, b = pair(fabric)
    other = fabric.faults.drop(program="somebody else", optional=True)
    spare = fabric.faults.drop(qp=a.new_qp(), optional=True)
    ours = fabric.faults.drop(program="python", qp=a.qp, times=1)
    assert write(a, b).ok
    assert (other.fired, spare.fired, ours.fired) == (0, 0, 1)


@pytest.mark.parametrize("options", [{"nth": 2}, {"when": lambda packet: packet.payload == b"1"}])
def test_a_forced_send_error_breaks_the_qp_in_order(fabric, options):
    a, b = pair(fabric)
    fabric.faults.fail_send("rem_op_err", **options)
    for wr_id in range(3):
        a.qp.post_write(b"%d" % wr_id, b.mr.remote(wr_id), wr_id=wr_id)
    completions = a.sent()
    assert outcomes(completions) == [(0, "SUCCESS"), (1, "REM_OP_ERR"), (2, "WR_FLUSH_ERR")]
    assert "the fault `fail_send REM_OP_ERR" in completions[1].explain()
    assert (a.qp.state, landed(b)) == (QPState.ERR, 1)


@pytest.mark.parametrize(("qp_type", "at_sender"), [(QPType.RC, "REM_OP_ERR"), (QPType.UD, "SUCCESS")])
def test_a_forced_receive_error_breaks_the_receiver(fabric, qp_type, at_sender):
    a, b = pair(fabric, qp_type)
    fabric.faults.fail_recv(hca.WCStatus.GENERAL_ERR, dst=b.host)
    b.qp.post_recv(b.mr)
    a.qp.post_send(b"x", to=a.to(b) if qp_type is QPType.UD else None)
    assert (statuses(a.sent() + b.received()), b.qp.state, b.untouched) == (
        [at_sender, "GENERAL_ERR"],
        QPState.ERR,
        True,
    )


@pytest.mark.parametrize(("trigger", "bytes_landed"), [({"at_byte": 4096}, 3072), ({"at_packet": 5}, 4096)])
def test_a_link_is_cut_at_an_exact_place_in_a_transfer(fabric, trigger, bytes_landed):
    a, b = pair(fabric, path_mtu=1024)
    fabric.faults.flap(b.host, **trigger)
    assert (write(a, b, 10000).status.name, landed(b)) == ("RETRY_EXC_ERR", bytes_landed)


def test_a_read_can_be_cut_too_and_finishes_when_the_link_returns(fabric):
    a, b = pair(fabric, path_mtu=1024)
    fabric.faults.flap(a.host, 0.2, at_byte=2049)
    b.fill(pattern(10000))
    a.qp.post_read(a.mr[:10000], b.mr.remote())
    fabric.sleep(0.1)
    assert (landed(a) <= 2048, a.host.port.state) == (True, PortState.DOWN)
    assert (statuses(a.sent()), a.memory[:10000]) == (["SUCCESS"], pattern(10000))


def test_a_device_is_killed_at_a_time(fabric):
    a, _ = pair(fabric)
    fabric.faults.kill("node0", at=3)
    assert (a.ctx.get_async_event().type, fabric.now) == (EventType.DEVICE_FATAL, 3)


def test_a_forced_event_does_what_the_real_one_does(fabric):
    a, b = pair(fabric)
    fabric.faults.event("cq_err", a.send_cq)
    fabric.faults.event(EventType.LID_CHANGE, b.host)
    assert (a.events(), a.qp.state) == ([(EventType.CQ_ERR, a.send_cq), (EventType.QP_FATAL, a.qp)], QPState.ERR)
    assert (b.events(), b.qp.state) == ([(EventType.LID_CHANGE, b.host.port)], QPState.RTS)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"nth": 3}, "never fired: it matched 2"),
        ({"at": 9}, "its time did not come"),
        ({"at_mad": "cm"}, "came 0 time"),
    ],
)
def test_a_fault_that_never_fired_fails_the_run(options, said):
    def run():
        with hca.Fabric() as fabric:
            a, b = pair(fabric)
            fabric.faults.drop(**options)
            a.qp.post_write(b"x", b.mr.remote())
            a.send_cq.wait()

    with pytest.raises(UnfiredFault, match=said):
        run()


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"src": "node9"}, "no host 'node9'"),
        ({"mad": "sa.path"}, "there are .*PathRecord"),
        ({"kind": "nonsense"}, "no kind of packet"),
        ({"nth": 0}, "nth is 0"),
        ({"nth": 1, "after": 1}, "contradict"),
        ({"chance": 20}, "chance is 20"),
        ({"qp": -1}, "out of range"),
    ],
)
def test_a_bad_fault_is_refused_and_leaves_nothing_behind(fabric, options, said):
    ends(fabric)
    with pytest.raises(hca.Refusal, match=said):
        fabric.faults.drop(**options)
    assert list(fabric.faults) == []
