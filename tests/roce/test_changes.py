"""Links and addresses that come and go."""

import errno

import pytest
from endpoints import End, connected

import hca_emu as hca
from hca_emu.testing import Endpoint

EVENT = hca.EventType


def write(near, far):
    near.qp.post_write(near.mr[:8], far.mr.remote())
    return near.cq.wait()[0]


def ipv4_slot(end):
    return next((entry.slot for entry in end.ctx.query_gid_table()[2:] if entry.type is hca.GIDType.ROCE_V2), None)


def test_field_report_12_the_ipv4_gid_returns_late_and_elsewhere(fabric):
    a, b = connected(fabric)
    busy, its_peer = (end.pd.create_qp(hca.QPType.RC, send_cq=end.cq) for end in (a, b))
    fabric.connect(busy, its_peer)
    stale = busy.query().av
    a.host.link.down()
    busy.post_write(a.mr[:8], b.mr.remote())
    assert a.statuses() == [hca.WCStatus.RETRY_EXC_ERR]
    a.host.link.up()
    assert [kind for kind, _ in a.events()] == [EVENT.PORT_ERR, *[EVENT.GID_CHANGE] * 2, EVENT.PORT_ACTIVE]
    assert (a.ctx.query_port().state, ipv4_slot(a)) == (hca.PortState.ACTIVE, None)
    assert a.ctx.get_async_event().type is EVENT.GID_CHANGE
    assert ipv4_slot(a) == 4
    with pytest.raises(hca.Refusal, match="that slot is empty") as refusal:
        a.pd.create_ah(stale)
    assert refusal.value.errno == errno.ENODATA
    assert busy.state is hca.QPState.ERR
    assert "port 1 of a was DOWN" in busy.status().first_error
    assert write(a, b).ok
    assert write(b, a).ok


def test_a_gid_that_nothing_holds_returns_to_its_slot(fabric, end):
    end.host.link.down(), end.host.link.up()
    assert ipv4_slot(end) is None
    fabric.run_until_idle()
    assert ipv4_slot(end) == 3


def test_static_addresses_outlast_the_link(fabric, end):
    end.host.port.netdev.address_delay = None
    end.host.link.down()
    assert ipv4_slot(end) == 3
    end.host.link.up(), fabric.run_until_idle()
    assert [kind for kind, _ in end.events()] == [EVENT.PORT_ERR, EVENT.PORT_ACTIVE]


def test_connect_waits_for_the_addresses(fabric):
    a, b = End(fabric, "a"), End(fabric, "b")
    b.host.link.down(), b.host.link.up()
    fabric.connect(a.qp, b.qp)
    assert a.qp.query().av.sgid_index == 3
    assert write(a, b).ok


def test_a_new_address_leaves_old_connections_dead(fabric, pair):
    a, b = pair
    b.host.port.netdev.remove_address(b.host.address), b.host.port.netdev.add_address("10.0.0.5/24")
    assert [kind for kind, _ in b.events()] == [EVENT.GID_CHANGE] * 4
    assert b.host.address == "10.0.0.5"
    assert "for ::ffff:127.0.10.2, which was not in the GID table of port 1 of b" in write(a, b).explain()
    for end in pair:
        end.qp.modify(state=hca.QPState.RESET)
    fabric.connect(a.qp, b.qp)
    assert write(a, b).ok


def test_faults_act_on_roce_and_show_no_lids(fabric, pair):
    seen = []
    fabric.faults.drop(src=pair[0].host, dst=pair[1].host, nth=1, when=lambda packet: seen.append(packet) or True)
    assert write(*pair).ok
    assert pair[0].qp.status().retransmissions == 1
    assert (seen[0].slid, seen[0].dlid) == (0, 0)


def test_traffic_finds_another_way_and_each_part_of_a_split_network_goes_on(fabric):
    left, right, detour = (fabric.add_switch() for _ in range(3))
    direct, last = fabric.add_link(left, right), fabric.add_link(left, detour)
    fabric.add_link(detour, right)
    a, b, c, d = (End(fabric, name, cabled=False) for name in "abcd")
    for end, switch in ((a, left), (b, right), (c, right), (d, detour)):
        fabric.add_link(end.host, switch)
    fabric.connect(a.qp, b.qp)
    direct.down()
    assert write(a, b).ok
    last.down()
    assert "switch0 had no way to port 1 of b" in write(a, b).explain()
    with pytest.raises(hca.Refusal, match="no working links lead"):
        a.pd.create_ah(hca.AddressVector.between(a.host.port, b.host.port))
    c.host.link.down(), c.host.link.up()
    fabric.connect(c.qp, d.qp)
    assert write(c, d).ok


@pytest.mark.parametrize("topology", [hca.Topology.back_to_back(), hca.Topology.fat_tree(100)])
def test_rdma_cm_crosses_a_topology(fabric, topology):
    first, *_, last = fabric.add_topology(topology)
    listener = last.rdma_cm.listen(7471)
    fabric.spawn(lambda: listener.get_request().accept(b"hello"))
    assert first.rdma_cm.connect(last.address, 7471).event.private_data.startswith(b"hello")


CHANGES = {
    "nothing": lambda near, far: None,
    "far address": lambda near, far: far.host.port.netdev.remove_address(far.host.address),
    "near address": lambda near, far: near.host.port.netdev.remove_address(near.host.address),
    "far MTU": lambda near, far: setattr(far.host.port.netdev, "mtu", 600),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_meets_the_very_next_packets_of_a_live_qp(name):
    with hca.Fabric(link="roce", live=True) as fabric:
        near, far = Endpoint(fabric, "near"), Endpoint(fabric, "far")
        fabric.connect(near.qp, far.qp, timeout=0)
        for size in (8, 8, None, 8, 1000):
            near.qp.post_write(near.mr[:size], far.mr.remote()) if size else CHANGES[name](near, far)
        assert len(near.cq.poll()) == {"nothing": 4, "far MTU": 3}.get(name, 2)
