import pytest
from fabric.networks import GROUP, can_write, connected, copies_heard, event_names, member, ring, write
from hypothesis import given, settings
from hypothesis import strategies as st
from transport.rig import End

import hca_emu as hca
from hca_emu import PortState, mad


def test_a_connection_survives_the_loss_of_the_link_that_it_used(fabric):
    hosts = ring(fabric)
    a, b = connected(*hosts[:2])
    [link] = fabric.find_links("s0", to="s1")
    link.down()
    assert write(a, b).ok
    assert (fabric.sm.path(a.host.port, b.host.port).hops, a.events(), b.events()) == (4, [], [])
    link.up()
    fabric.run()
    assert fabric.sm.path(a.host.port, b.host.port).hops == 3


def test_with_no_sm_nobody_reroutes(fabric):
    a, b = connected(*ring(fabric)[:2])
    fabric.sm.stop()
    fabric.find_links("s0", to="s1")[0].down()
    assert "of s0 was DOWN" in write(a, b).explain()


def test_hosts_that_the_sm_cannot_reach_stay_as_they_are_until_it_can(fabric):
    hosts = ring(fabric, 4)
    a, b = connected(*hosts[1:3])
    cut = [*fabric.find_links("s0", to="s1"), *fabric.find_links("s2", to="s3")]
    for link in cut:
        link.down()
    assert write(a, b).ok
    b.host.link.down()
    b.host.link.up()
    fabric.run()
    assert (a.host.port.state, b.host.port.state) == (PortState.ACTIVE, PortState.INIT)
    assert fabric.sm.port_by_lid(a.host.port.lid) is None
    cut[1].up()
    assert (event_names(a), event_names(b)) == (["CLIENT_REREGISTER"], ["PORT_ERR", "CLIENT_REREGISTER", "PORT_ACTIVE"])
    assert can_write(hosts[0], hosts[1])


def test_a_restart_keeps_lids_and_connections_and_forgets_groups(fabric):
    hosts = ring(fabric)
    a, b = connected(*hosts[:2])
    ends = [member(host) for host in hosts]
    fabric.sm.restart(after=5)
    fabric.sleep(4)
    assert (fabric.sm.running, write(a, b).ok, list(fabric.sm.groups)) == (False, True, [GROUP])
    assert (event_names(a), fabric.sm.groups, write(a, b).ok) == (["CLIENT_REREGISTER"], {}, True)
    fabric.sm.join(hosts[0].port, GROUP)
    assert copies_heard(ends[0], ends) == [1, 0, 0]


def test_an_sm_on_another_port_takes_the_sa_with_it(fabric):
    hosts = ring(fabric)
    a = End(hosts[0])
    old = a.ctx.query_port().sm_lid
    fabric.sm.restart(port=hosts[2])
    assert event_names(a) == ["CLIENT_REREGISTER", "SM_CHANGE"]
    assert a.ctx.query_port().sm_lid == hosts[2].port.lid
    assert a.host.sa.path(hosts[1].port.gid).dlid == hosts[1].port.lid
    assert [a.host.mad.get(mad.PortInfo, lid).capability_mask & 2 for lid in (old, hosts[2].port.lid)] == [0, 2]


@pytest.mark.parametrize("by_restart", [False, True])
def test_after_lids_are_reassigned_old_connections_fail_and_new_ones_work(fabric, by_restart):
    hosts = ring(fabric)
    a, b = connected(*hosts[:2])
    before = {port.lid for port in fabric.sm.ports()}
    fabric.sm.restart(reassign_lids=True) if by_restart else fabric.sm.reassign_lids()
    assert event_names(a) == ["CLIENT_REREGISTER"] * by_restart + ["LID_CHANGE", "SM_CHANGE"]
    assert before.isdisjoint(port.lid for port in fabric.sm.ports())
    assert "no route" in write(a, b).explain()
    assert can_write(*hosts[:2])


def test_a_port_can_be_given_chosen_lids(fabric):
    a, b, c = ring(fabric)
    fabric.sm.set_lid(b, b.port.lid)
    assert can_write(a, b)
    fabric.sm.set_lid(b, 0x40, lmc=2)
    assert [a.mad.get(mad.NodeInfo, lid).port_guid for lid in range(0x40, 0x44)] == [b.port.guid] * 4
    for lid, lmc, why in ((0x42, 0, "belongs to port 1 of node1"), (0x51, 1, "multiple of 2"), (0xC000, 0, "range")):
        with pytest.raises(hca.Refusal, match=why):
            fabric.sm.set_lid(c, lid, lmc)
    assert c.port.lid == 3


def test_partitions_change_tables_in_place_and_tell_only_those_concerned(fabric):
    a, b, c = ends = [End(host) for host in ring(fabric)]
    fabric.sm.set_partition(1, full=[a.host], limited=[b.host.port])
    fabric.sm.set_partition(0x8002, full=[a.host, b.host])
    assert [end.host.port.pkeys[:3] for end in ends] == [[0xFFFF, 0x8001, 0x8002], [0xFFFF, 1, 0x8002], [0xFFFF, 0, 0]]
    assert (event_names(b), event_names(c)) == (["PKEY_CHANGE"] * 2, [])
    fabric.connect(a.qp, b.qp, pkey_index=1)
    assert write(b, a).ok
    fabric.sm.remove_partition(1)
    assert (b.host.port.pkeys[:3], write(b, a).ok) == ([0xFFFF, 0, 0x8002], False)


def test_those_left_out_of_the_default_partition_reach_the_sa_but_not_each_other(fabric):
    a, b, c = ring(fabric)
    fabric.sm.set_partition(0x7FFF, full=[a])
    assert (b.port.pkeys[0], can_write(b, a), can_write(b, c)) == (0x7FFF, True, False)
    assert b.sa.path(a.port.gid).dlid == a.port.lid


def test_a_partition_that_does_not_fit_one_member_is_given_to_none(fabric):
    roomy, cramped = fabric.add_host(), fabric.add_host(max_pkeys=1)
    with pytest.raises(hca.ExhaustedError, match="port 1 of node1"):
        fabric.sm.set_partition(1, full=[roomy, cramped])
    assert roomy.port.pkeys[1] == 0


def test_a_stopped_sm_saves_changes_for_its_start(fabric):
    end = End(fabric.add_host())
    fabric.sm.stop()
    fabric.sm.set_lid(end.host, 9)
    fabric.sm.set_prefix(0xFEC0 << 48)
    fabric.sm.set_partition(5, full=[end.host])
    assert (end.events(), end.host.port.lid) == ([], 1)
    fabric.sm.start()
    assert event_names(end) == ["PKEY_CHANGE", "CLIENT_REREGISTER", "LID_CHANGE", "GID_CHANGE"]
    assert (end.host.port.lid, end.host.port.gid[:2]) == (9, b"\xfe\xc0")


def test_clients_can_be_asked_to_register_again(fabric):
    a, b = member(fabric.add_host()), member(fabric.add_host())
    fabric.sm.reregister(a.host)
    fabric.sm.reregister()
    assert (event_names(a), event_names(b)) == (["CLIENT_REREGISTER"] * 2, ["CLIENT_REREGISTER"])
    assert copies_heard(a, [b]) == [1]


def test_a_port_that_has_been_down_must_join_again(fabric):
    ends = [member(host) for host in ring(fabric)]
    ends[1].host.link.down()
    ends[1].host.link.up()
    fabric.run()
    assert copies_heard(ends[2], ends) == [1, 0, 1]
    fabric.sm.join(ends[1].host.port, GROUP)
    assert copies_heard(ends[2], ends) == [1, 1, 1]


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(st.integers(0, 60), st.sampled_from([0, 5e-5, 1e-4, 1])), max_size=25))
def test_whatever_befalls_links_and_sm_all_routes_are_shortest_and_groups_get_one_copy_once_it_stops(steps):
    with hca.Fabric() as fabric:
        hosts, sm = fabric.add_topology(hca.Topology.fat_tree(9, radix=4)), fabric.sm
        ends = [member(host) for host in hosts]
        hops = [sm.path(a.port, b.port).hops for a in hosts for b in hosts]
        others = [sm.stop, sm.start, sm.reassign_lids, lambda: sm.restart(port=hosts[8]), sm.restart]
        for choice, pause in steps:
            if choice < len(fabric.links):
                link = fabric.links[choice]
                link.down() if link.is_up else link.up()
            else:
                others[choice % len(others)]()
            fabric.sleep(pause)
        for link in fabric.links:
            link.up()
        sm.start()
        fabric.run()
        assert {end.state for link in fabric.links for end in link.ends} == {PortState.ACTIVE}
        assert [sm.path(a.port, b.port).hops for a in hosts for b in hosts] == hops
        for host in hosts:
            sm.join(host.port, GROUP)
        assert [copies_heard(sender, ends) for sender in ends[::4]] == [[1] * 9] * 3
