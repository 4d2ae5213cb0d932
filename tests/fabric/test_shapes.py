import pytest
from fabric.networks import can_write, connected, ring, write

import hca_emu as hca
from hca_emu import PortState, Topology


def test_back_to_back_hosts_need_no_switch(fabric):
    a, b = fabric.add_topology(Topology.back_to_back())
    assert (fabric.switches, fabric.sm.port, b.port.peer) == ({}, a.port, a.port)
    assert can_write(b, a)
    assert b.sa.path(a.port.gid).dlid == a.port.lid


def test_a_star_has_one_switch_between_any_two_hosts(fabric):
    hosts = fabric.add_topology(Topology.star(5))
    assert {fabric.sm.path(hosts[0].port, host.port).hops for host in hosts[1:]} == {2}


def test_a_fat_tree_of_648_hosts_comes_up_and_uses_every_spine(fabric):
    hosts = fabric.add_topology(Topology.fat_tree(648))
    assert (len(hosts), len(fabric.switches), len(fabric.links)) == (648, 54, 1296)
    assert {end.state for link in fabric.links for end in link.ends} == {PortState.ACTIVE}
    assert len({host.port.lid for host in hosts} - {0}) == 648
    assert [fabric.sm.path(hosts[0].port, host.port).hops for host in hosts] == [0] + [2] * 17 + [4] * 630
    assert all(can_write(hosts[0], host) for host in hosts[-18:])
    assert [fabric.switches["leaf0"].port(number).counters().xmit_packets for number in range(19, 37)] == [1] * 18


@pytest.mark.parametrize(("count", "radix", "longest"), [(1, 4, 0), (7, 4, 4), (16, 4, 6), (17, 4, 8), (25, 10, 4)])
def test_a_fat_tree_has_as_few_levels_as_its_radix_allows(fabric, count, radix, longest):
    ports = [host.port for host in fabric.add_topology(Topology.fat_tree(count, radix))]
    assert max(fabric.sm.path(one, other).hops for one in ports for other in ports) == longest


def test_the_default_switch_gets_company_when_it_is_full(fabric):
    first = fabric.add_host()
    assert first.port.lid == 1
    hosts = [fabric.add_host(profile="mlx4") for _ in range(260)]
    assert list(fabric.switches) == ["switch0", "spine0", "switch1", "switch2"]
    assert can_write(hosts[-1], first)
    assert can_write(fabric.add_host(), hosts[130])


def test_a_path_is_as_slow_as_its_worst_link_and_adds_up_their_latencies(fabric):
    a, b = fabric.add_host(cabled=False), fabric.add_host(cabled=False, profile="mthca")
    near, far = fabric.add_switch(), fabric.add_switch()
    fabric.add_link(a, near, latency=1e-3)
    fabric.add_link(near, far, width=1, speed="SDR", latency=2e-3)
    assert fabric.add_link(far, b).speed == b.device.profile.lane_speed
    path = fabric.sm.path(a.port, b.port)
    assert (path.rate_mbps, path.hops, path.latency, path.mtu) == (2000, 3, 3e-3, hca.MTU.MTU_2048)
    assert write(*connected(a, b), 16000).ok
    assert fabric.now == pytest.approx(2 * 3e-3 + 16000 * 8 / 2e9, abs=5e-6)


def test_counters_show_the_packets_on_their_way_and_nowhere_else(fabric):
    hosts = ring(fabric)
    a, b = connected(*hosts[:2])
    assert write(a, b, 2 * 4096).ok
    sent, arrived = hosts[0].port.counters(), hosts[1].port.counters()
    headers = 2 * (8 + 12 + 4) + 16
    assert (sent.xmit_packets, sent.xmit_data * 4, sent.rcv_packets) == (2, 2 * 4096 + headers, 1)
    assert (arrived.rcv_packets, arrived.rcv_data) == (2, sent.xmit_data)
    assert not any(any(port.counters()) for port in fabric.switches["s2"].ports.values())
    hosts[0].link.down()
    hosts[0].port.clear_counters()
    assert not write(a, b).ok
    assert hosts[0].port.counters() == (*[0] * 11, 8)
    assert hosts[0].port.peer.counters().link_downed == 1


def test_links_are_found_by_name(fabric):
    host = fabric.add_host("a", profile="mlx4")
    second = fabric.add_device(host, "hca1")
    first, other_port, other_device = fabric.links
    assert fabric.find_links("a") == fabric.find_links("switch0", to="a") == fabric.links
    assert fabric.find_links("a:2") == fabric.find_links("a/hca0:2") == [other_port]
    assert fabric.find_links("a/hca1") == [other_device] == [second.port().link]
    assert fabric.find_links("switch0:1") == [first]
    for name, why in (("swich0", "as in 'switch0'"), ("switch0:9", "has no cable"), ("a:3", "port count is 2")):
        with pytest.raises(hca.Refusal, match=why):
            fabric.find_links(name)


def test_a_refused_link_or_topology_changes_nothing(fabric):
    cabled, loose, switch = (
        fabric.add_host("node1"),
        fabric.add_host("x", cabled=False),
        fabric.add_switch("s", ports=1),
    )
    with hca.Fabric() as other, pytest.raises(hca.Refusal, match="another fabric"):
        fabric.add_link(loose, other.add_switch())
    for attempt, why in (
        (lambda: fabric.add_link(cabled, switch), "node1 has no free port"),
        (lambda: fabric.add_link(switch, switch), "s has no free port"),
        (lambda: fabric.add_link(loose, switch.port(0)), "cannot take"),
        (lambda: fabric.add_link(loose, switch, width=3), "1, 2, 4, 8, 12"),
        (lambda: fabric.add_link(loose, switch, latency=-1), "between 0 and 1"),
        (lambda: fabric.add_switch("x"), "named 'x'"),
        (lambda: fabric.add_topology(Topology.back_to_back()), "named 'node1'"),
        (lambda: Topology.fat_tree(8, radix=5), "radix cannot be 5"),
        (lambda: Topology.fat_tree(20000, radix=4), "raise radix"),
        (lambda: loose.link, "has no cable"),
    ):
        with pytest.raises((hca.Refusal, ValueError), match=why):
            attempt()
    assert (list(fabric.hosts), len(fabric.switches), len(fabric.links)) == (["node1", "x"], 2, 1)
