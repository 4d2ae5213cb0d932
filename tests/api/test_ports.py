import pytest
from endpoints import End

import hca_emu as hca
from hca_emu import EventType, PortState


def kinds(end):
    return [kind for kind, _ in end.events()]


def test_ports_are_active_without_ceremony(fabric):
    a, b = End(fabric, "a"), End(fabric, "b", profile="mlx4")
    assert len({port.lid for end in (a, b) for port in end.host.device.ports.values()} - {0}) == 3
    assert (b.ctx.query_port(2).state, b.events(), fabric.now) == (PortState.ACTIVE, [], 0)


def test_a_late_sm_takes_a_port_through_armed_with_its_events(fabric):
    host = fabric.add_host()
    fabric.sm.start(after=45)
    ctx = host.open()
    assert ctx.query_port()[:3] == (PortState.INIT, hca.PhysState.LINK_UP, 0)
    fabric.run_until(lambda: host.port.state is PortState.ARMED)
    host.port.wait_active()
    assert fabric.now == pytest.approx(45, abs=0.001)
    events = [event.type for event in ctx.take_async_events()]
    assert events == [EventType.CLIENT_REREGISTER, EventType.LID_CHANGE, EventType.PORT_ACTIVE]


def test_it_is_too_late_to_delay_an_sm_that_has_acted(fabric, end):
    with pytest.raises(hca.Refusal, match="sm=False"):
        fabric.sm.start(after=1)


def test_connect_waits_for_an_sm_only_if_one_is_coming():
    with hca.Fabric(sm=False) as fabric:
        a, b = End(fabric, "a"), End(fabric, "b")
        with pytest.raises(hca.Refusal, match=r"sm\.start"):
            fabric.connect(a.qp, b.qp)
        with pytest.raises(hca.Deadlock, match="is INIT, and no SM is running"):
            a.ctx.get_async_event()
        fabric.sm.start(after=7)
        fabric.connect(a.qp, b.qp)
        assert (round(fabric.now), a.qp.query().av.dlid) == (7, b.host.port.lid)


def test_a_short_flap_is_survived_and_needs_the_sm(fabric, pair):
    a, b = pair
    b.host.link.down()
    a.qp.post_write(b"x", b.mr.remote())
    fabric.call_later(0.1, b.host.link.up)
    assert a.cq.wait()[0].ok
    assert kinds(b) == [EventType.PORT_ERR, EventType.CLIENT_REREGISTER, EventType.PORT_ACTIVE]
    fabric.sm.stop()
    b.host.link.down()
    b.host.link.up()
    fabric.run()
    assert (a.host.port.state, b.host.port.state) == (PortState.ACTIVE, PortState.INIT)


def test_two_limited_members_cannot_talk(fabric):
    a, b = End(fabric, "a"), End(fabric, "b")
    for end in (a, b):
        end.host.port.set_pkeys([0x7FFF, 0x8001])
    assert (kinds(a), a.ctx.query_pkey(1, 1)) == ([EventType.PKEY_CHANGE], 0x8001)
    fabric.connect(a.qp, b.qp)
    a.qp.post_send(b"x")
    assert "0x7fff (limited member)" in a.cq.wait()[0].explain()
    assert b.ctx.query_port().bad_pkey_count
