"""The CM's own interface, in service ids and paths."""

import pytest
from management import leftovers, names, watch

import hca_emu as hca
from hca_emu import cm
from hca_emu.core.cm import ConnParam, IBCMEventType, RejectReason, State

SERVICE = 0x1000


class Side:
    def __init__(self, host):
        self.host, self.events = host, host.fabric.queue()
        self.connection = None

    def next(self, kind):
        event = self.events.get()
        assert event.type is kind
        self.connection = event.source
        return event.message or event.error

    def connect(self, peer, offer=None, **keywords):
        path = self.host.sa.path(peer.host.port.gid)
        self.connection = self.host.cm.connect(path, SERVICE, offer or ConnParam(10), self.events.put, **keywords)


@pytest.fixture
def active(a):
    return Side(a)


@pytest.fixture
def passive(b):
    side = Side(b)
    side.listener = b.cm.listen(SERVICE, side.events.put)
    return side


def reach_rep(active, passive):
    active.connect(passive)
    passive.next(IBCMEventType.REQ_RECEIVED)
    passive.connection.accept(ConnParam(20))
    active.next(IBCMEventType.REP_RECEIVED)


def establish(active, passive):
    reach_rep(active, passive)
    active.connection.confirm()
    passive.next(IBCMEventType.ESTABLISHED)


def test_every_message_carries_its_full_private_data(fabric, active, passive):
    seen = watch(fabric, mad="cm")
    active.connect(passive, ConnParam(10, b"q" * 92))
    assert passive.next(IBCMEventType.REQ_RECEIVED).private_data == b"q" * 92
    passive.connection.accept(ConnParam(20, b"p" * 196))
    assert active.next(IBCMEventType.REP_RECEIVED).private_data == b"p" * 196
    active.connection.confirm(b"u" * 224)
    assert passive.next(IBCMEventType.ESTABLISHED).private_data == b"u" * 224
    passive.connection.disconnect(b"d" * 220)
    assert active.next(IBCMEventType.DREQ_RECEIVED).private_data == b"d" * 220
    active.connection.disconnect(b"e" * 224)
    assert passive.next(IBCMEventType.DREP_RECEIVED).private_data == b"e" * 224
    assert names(seen) == ["REQ", "REP", "RTU", "DREQ", "DREP"]
    assert [one.tid for one in seen] == [seen[0].tid] * 3 + [seen[3].tid] * 2


def test_too_much_private_data_is_refused_and_changes_nothing(active, passive):
    with pytest.raises(hca.Refusal, match=r"93 bytes.*room for 92"):
        active.connect(passive, ConnParam(10, bytes(93)))
    assert leftovers(active.host) == []
    active.connect(passive)
    passive.next(IBCMEventType.REQ_RECEIVED)
    with pytest.raises(hca.Refusal, match="room for 148"):
        passive.connection.reject(private_data=bytes(149))
    passive.connection.reject(RejectReason.NO_RESOURCES, b"j" * 148)
    rej = active.next(IBCMEventType.REJ_RECEIVED)
    assert (rej.reason, rej.private_data) == (3, b"j" * 148)


def test_an_unanswered_req_is_sent_16_times_in_98_seconds(fabric, active, passive):
    lost = fabric.faults.drop(mad=cm.REQ)
    active.connect(passive)
    assert "sent 16 times" in str(active.next(IBCMEventType.REQ_UNANSWERED))
    assert (lost.fired, round(fabric.now), leftovers(active.host)) == (16, 98, [])


@pytest.mark.parametrize("message", ["REQ", "REP", "RTU", "DREQ", "DREP"])
@pytest.mark.parametrize("fault", ["drop", "duplicate"])
def test_a_lost_or_doubled_message_changes_no_outcome(fabric, active, passive, message, fault):
    getattr(fabric.faults, fault)(mad=f"cm.{message}", nth=1)
    establish(active, passive)
    active.connection.disconnect()
    passive.next(IBCMEventType.DREQ_RECEIVED)
    passive.connection.disconnect()
    active.next(IBCMEventType.DREP_RECEIVED)
    for side in (active, passive):
        side.next(IBCMEventType.TIMEWAIT_EXIT)
    passive.listener.close()
    fabric.run()
    assert [(len(side.events), leftovers(side.host)) for side in (active, passive)] == [(0, [])] * 2


@pytest.mark.parametrize("asks", [False, True])
def test_an_mra_keeps_the_requester_waiting(fabric, active, passive, asks):
    active.connect(passive, retries=1)
    passive.next(IBCMEventType.REQ_RECEIVED)
    if asks:
        passive.connection.ask_for_time()
        active.next(IBCMEventType.MRA_RECEIVED)
    fabric.sleep(60)
    passive.connection.accept(ConnParam(20))
    active.next(IBCMEventType.REP_RECEIVED if asks else IBCMEventType.REQ_UNANSWERED)


def test_an_mra_keeps_the_replier_waiting_but_not_for_ever(fabric, active, passive):
    reach_rep(active, passive)
    active.connection.ask_for_time(22)
    passive.next(IBCMEventType.MRA_RECEIVED)
    passive.next(IBCMEventType.REP_UNANSWERED)
    assert fabric.now == pytest.approx(16 * (16.384 + 2.048), abs=0.1)


def test_a_first_packet_establishes_when_the_rtu_is_lost(fabric, active, passive):
    fabric.faults.drop(mad="cm.RTU")
    contexts = [side.host.open() for side in (active, passive)]
    client, server = (ctx.alloc_pd().create_qp(hca.QPType.RC, send_cq=ctx.create_cq(4)) for ctx in contexts)
    active.connect(passive, ConnParam(client.qp_num))
    passive.next(IBCMEventType.REQ_RECEIVED)
    for state in (hca.QPState.INIT, hca.QPState.RTR):
        server.modify(**passive.connection.qp_attributes(state))
    server.post_recv()
    passive.connection.accept(ConnParam(server.qp_num))
    active.next(IBCMEventType.REP_RECEIVED)
    for state in (hca.QPState.INIT, hca.QPState.RTR, hca.QPState.RTS):
        client.modify(**active.connection.qp_attributes(state))
    active.connection.confirm()
    client.post_send()
    assert contexts[1].get_async_event().type is hca.EventType.COMM_EST
    passive.connection.notify_established()
    passive.next(IBCMEventType.ESTABLISHED)
    fabric.run()
    assert fabric.now < 1  # no REP was repeated


def test_a_dreq_that_overtakes_the_rtu_ends_the_connection(fabric, active, passive):
    hold = fabric.faults.hold(mad="cm.RTU")
    reach_rep(active, passive)
    active.connection.confirm()
    active.connection.disconnect()
    passive.next(IBCMEventType.DREQ_RECEIVED)
    hold.release()
    fabric.sleep(1)
    assert (passive.connection.state, len(passive.events)) == (State.DREQ_RECEIVED, 0)


def test_crossing_disconnects_both_end_in_timewait(fabric, active, passive):
    establish(active, passive)
    for side in (active, passive):
        side.connection.disconnect()
    for side in (active, passive):
        side.next(IBCMEventType.DREQ_RECEIVED)
    for side in (active, passive):
        side.connection.disconnect()
    fabric.sleep(2)
    assert [side.connection.state for side in (active, passive)] == [State.TIMEWAIT] * 2
    fabric.sleep(0.1)
    assert [side.connection.state for side in (active, passive)] == [State.IDLE] * 2


def test_an_old_req_in_timewait_is_rejected_as_stale(fabric, active, passive):
    fabric.faults.duplicate(1, mad="cm.REQ")
    rejections = watch(fabric, mad="cm.REJ")
    establish(active, passive)
    passive.connection.close()
    fabric.run()
    assert [one.record.reason for one in rejections] == [RejectReason.STALE_CONNECTION]
    assert len(passive.events) == 0


def test_a_peer_that_forgot_a_connection_is_told_stale_and_then_gets_in(fabric, active, passive):
    establish(active, passive)
    active.connection.ignore()
    active.connect(passive)
    assert active.next(IBCMEventType.REJ_RECEIVED).reason == RejectReason.STALE_CONNECTION
    for side, kind in [(passive, "DREP_RECEIVED"), (passive, "TIMEWAIT_EXIT"), (active, "TIMEWAIT_EXIT")]:
        side.next(IBCMEventType[kind])
    establish(active, passive)


def test_a_rep_for_a_qp_that_is_still_connected_is_rejected_as_stale(active, passive):
    establish(active, passive)
    passive.connection.ignore()
    active.connect(passive, ConnParam(11))
    passive.next(IBCMEventType.REQ_RECEIVED)
    passive.connection.accept(ConnParam(20))
    assert passive.next(IBCMEventType.REJ_RECEIVED).reason == RejectReason.STALE_CONNECTION


def test_closing_before_the_rep_tells_the_peer(active, passive):
    active.connect(passive)
    passive.next(IBCMEventType.REQ_RECEIVED)
    active.connection.close()
    assert passive.next(IBCMEventType.REJ_RECEIVED).reason == RejectReason.TIMEOUT
    with pytest.raises(hca.Refusal, match="in IDLE"):
        passive.connection.accept(ConnParam(20))


def test_a_dreq_to_a_dead_peer_ends_by_itself(active, passive):
    establish(active, passive)
    passive.host.link.down()
    active.connection.disconnect()
    active.next(IBCMEventType.DREQ_UNANSWERED)
    active.next(IBCMEventType.TIMEWAIT_EXIT)
    assert leftovers(active.host) == []


@pytest.mark.parametrize("lost", ["SIDR_REQ", "SIDR_REP"])
def test_a_service_lookup_survives_a_loss(fabric, a, b, active, lost):
    fabric.faults.drop(mad=f"cm.{lost}", nth=1)
    b.cm.listen(SERVICE, lambda event: event.source.answer(33, 44, event.message.private_data[:136]))
    a.cm.look_up(a.sa.path(b.port.gid), SERVICE, active.events.put, b"x" * 216)
    rep = active.next(IBCMEventType.REP_RECEIVED)
    assert (rep.status, rep.qp_num, rep.qkey, rep.private_data) == (0, 33, 44, b"x" * 136)
    assert a.cm.lookups == b.cm.lookups == {}
