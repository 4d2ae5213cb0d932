"""The SMA and PMA, driven by MADs from a host, as OpenSM and the diagnostic tools drive them."""

import pytest
from fabric.networks import can_write, connected, ring, write

import hca_emu as hca
from hca_emu import PhysState, PortState, mad
from hca_emu.core.mad import Mad, Method, MgmtClass, NodeInfo, PortInfo

A, B, SWITCH = [], [1, 2], [1]  # directed routes from the first host


@pytest.fixture
def bare():
    with hca.Fabric(sm=False) as fabric:
        yield fabric.add_topology(hca.Topology.star(2))


def put(host, path, record, modifier=0):
    with host.mad.register(MgmtClass.DIRECTED_SMP) as agent:
        return agent.request(Mad.of(Method.SET, record, modifier).along(path)).record


def set_port(host, path, number, **fields):
    info = host.mad.get(PortInfo, path=path, modifier=number)
    return put(host, path, info.replace(**{"state": 0, "phys_state": 0} | fields), number)


def give_addresses(host):
    for path, lid in ((A, 11), (B, 12), (SWITCH, 13)):
        set_port(host, path, 0, lid=lid, sm_lid=11)
    put(host, SWITCH, mad.LinearForwardingTable.unpack(bytes([255] * 11 + [1, 2, 0]).ljust(64, b"\xff")))
    put(host, SWITCH, mad.SwitchInfo(linear_fdb_top=13, port_state_change=1))


def test_directed_routes_find_every_node_before_any_has_a_lid():
    with hca.Fabric(sm=False) as fabric:
        host = ring(fabric)[0]
        found, paths = {}, [[1]]
        for path in paths:
            info = host.mad.get(NodeInfo, path=path)
            if found.setdefault(info.node_guid, path) is path and info.node_type == 2:
                ports = [
                    n for n in range(1, 37) if host.mad.get(PortInfo, path=path, modifier=n).state > PortState.DOWN
                ]
                paths += [[*path, number] for number in ports]
        assert set(found) == {end.node.guid for link in fabric.links for end in link.ends}
        text = bytes(host.mad.get(mad.NodeDescription, path=found[fabric.hosts["node2"].device.guid]))
        assert text.rstrip(b"\0") == b"node2 hca0"


@pytest.mark.parametrize("path", [[2], [1, 3], [1, 99], [1, 2, 1]])
def test_a_route_through_a_dead_port_or_an_hca_gets_no_answer(bare, path):
    with pytest.raises(hca.Timeout):
        bare[0].mad.get(NodeInfo, path=path)


def test_smps_alone_bring_a_subnet_up_and_init_passes_nothing_else(bare):
    a, b = bare
    give_addresses(a)
    assert a.mad.get(NodeInfo, 12).port_guid == b.port.guid
    with pytest.raises(hca.Timeout):
        a.mad.get(mad.PortCounters(port_select=1), 12)
    with pytest.raises(mad.MadError):
        set_port(a, B, 1, state=PortState.ACTIVE)
    for state in (PortState.ARMED, PortState.ACTIVE):
        for path, number in ((A, 1), (B, 1), (SWITCH, 1), (SWITCH, 2)):
            assert set_port(a, path, number, state=state).state == state
    assert can_write(b, a)


def test_the_built_in_sm_keeps_the_lids_of_the_one_before(bare):
    give_addresses(bare[0])
    bare[0].fabric.sm.start()
    assert can_write(*bare)
    assert [host.port.lid for host in bare] == [11, 12]


def test_a_switch_repeats_its_trap_until_it_is_repressed(bare):
    a, b = bare
    give_addresses(a)
    agent = a.mad.register(MgmtClass.SMP, [Method.TRAP])
    b.link.down()
    first, second = agent.receive(), agent.receive()
    assert (first.record.trap_number, first.record.issuer_lid, first.tid) == (128, 13, second.tid)
    agent.send(Mad(MgmtClass.SMP, Method.TRAP_REPRESS, first.attribute, tid=first.tid), 13, keep_tid=True)
    with pytest.raises(hca.Timeout):
        agent.receive(timeout=60)
    assert a.mad.get(mad.SwitchInfo, 13).port_state_change


def test_a_port_can_be_disabled_and_retrained_narrower(fabric):
    a, b = fabric.add_host(), fabric.add_host()
    set_port(a, SWITCH, 2, phys_state=PhysState.DISABLED)
    b.link.up()
    assert (b.port.state, b.port.peer.query().phys_state) == (PortState.DOWN, PhysState.DISABLED)
    set_port(a, SWITCH, 2, phys_state=PhysState.POLLING, link_width_enabled=1)
    b.port.wait_active()
    assert (b.link.width, b.link.speed, fabric.sm.path(a.port, b.port).rate_mbps) == (1, "EDR", 25000)


def test_an_m_key_shuts_out_those_who_lack_it(bare):
    a, b = bare
    set_port(a, B, 1, m_key=0x1234, m_key_protect_bits=1)
    assert a.mad.get(PortInfo, path=B).m_key == 0
    with pytest.raises(hca.Timeout):
        set_port(a, B, 1, lid=5)
    assert (b.port.lid, a.mad.get(PortInfo, path=B).m_key_violations > 0) == (0, True)


def test_a_forwarding_loop_loses_the_packet_and_counts_it(fabric):
    hosts = ring(fabric)
    a, b = connected(hosts[0], hosts[2])
    for path, port in (([1], 3), ([1, 3], 2)):  # s0 and s1 send everything to each other
        put(hosts[0], path, mad.LinearForwardingTable.unpack(bytes([port] * 64)))
    assert write(a, b).status is hca.WCStatus.RETRY_EXC_ERR
    assert sum(end.counters().rcv_switch_relay_errors for end in fabric.find_links("s0", to="s1")[0].ends) == 8


def test_the_pma_reads_and_clears_counters_one_by_one(fabric):
    hosts = ring(fabric)
    assert write(*connected(*hosts[1:]), 4096).ok
    lid, expected = fabric.switches["s1"].port(0).lid, hosts[1].port.counters().xmit_data
    assert hosts[0].mad.get(mad.PortCountersExtended(port_select=1), lid).rcv_data == expected
    clear = Mad.of(Method.SET, mad.PortCounters(port_select=1, counter_select=1 << 13))
    counters = hosts[0].mad.register(MgmtClass.PERFORMANCE).request(clear, lid).record
    assert (counters.rcv_data, counters.rcv_packets) == (0, 1)
    with pytest.raises(mad.MadError):
        hosts[0].mad.get(mad.PortCounters(port_select=37), lid)


def test_xdr_has_its_own_fields_and_can_be_disabled(fabric):
    a, b = fabric.add_host(lane_speed="XDR"), fabric.add_host(lane_speed="XDR")
    assert (fabric.sm.path(a.port, b.port).rate_mbps, a.sa.path(b.port.gid).rate) == (800_000, 23)
    info = a.mad.get(PortInfo, path=B)
    assert (bytes(info)[56], info.link_speed_ext_active, info.capability_mask2 & 0x1800) == (0b0_01_01_001, 8, 0x1800)
    for enabled, speed in ((0, "XDR"), (6, "NDR"), (7, "XDR")):
        set_port(a, SWITCH, 2, phys_state=PhysState.POLLING, link_speed_ext2_enabled=enabled)
        b.port.wait_active()
        assert b.link.speed == speed
