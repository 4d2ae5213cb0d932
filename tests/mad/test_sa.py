import errno

import pytest
from management import leftovers

import hca_emu as hca
from hca_emu import mad, sa
from hca_emu.core.mad import Mad, Method, Status
from hca_emu.core.sa import JoinState, MCMemberRecord, PathRecord, Selector

MGID = bytes.fromhex("ff12" + "00" * 13 + "01")


def group(mgid=MGID, **fields):
    return MCMemberRecord(
        **{"mgid": mgid, "qkey": 7, "pkey": 0xFFFF, "sl": 0, "flow_label": 0, "traffic_class": 0} | fields
    )


def status_of(call):
    with pytest.raises(mad.MadError) as caught:
        call()
    assert caught.value.errno == errno.EINVAL
    return caught.value.status


def test_a_path_has_the_smaller_mtu_and_the_slower_rate(fabric, a):
    old = fabric.add_host(profile="mthca", max_mtu=1024, lane_speed="SDR")
    path = a.sa.path(old.port.gid, service_id=99)
    assert (path.slid, path.dlid, path.service_id) == (a.port.lid, old.port.lid, 99)
    assert (path.mtu, path.rate, path.pkey) == (hca.MTU.MTU_1024, 3, 0xFFFF)


def test_selectors_narrow_a_path_or_rule_it_out(a, b):
    assert a.sa.path(b.port.gid, mtu_selector=Selector.LESS_THAN, mtu=4).mtu == 3
    assert a.sa.path(b.port.gid, rate_selector=Selector.EXACTLY, rate=7).rate == 7
    assert status_of(lambda: a.sa.path(b.port.gid, mtu_selector=Selector.GREATER_THAN, mtu=5)) == Status.NO_RECORDS


def test_a_path_needs_an_active_port_and_a_shared_partition(fabric, a, b):
    a.port.set_pkeys([0x7FFF, 0x8001])
    b.port.set_pkeys([0x7FFF, 0x0001])
    assert a.sa.path(b.port.gid).pkey == 0x8001
    assert status_of(lambda: a.sa.path(b.port.gid, pkey=0xFFFF)) == Status.NO_RECORDS
    b.link.down()
    fabric.sleep(1)
    for gid in (b.port.gid, bytes(16)):
        assert status_of(lambda: a.sa.path(gid)) == Status.NO_RECORDS  # noqa: B023


def test_node_and_port_records_say_what_the_firmware_says(fabric, a):
    hosts = [a, *(fabric.add_host() for _ in range(9))]
    nodes = a.sa.table(sa.NodeRecord(node_type=1))
    assert sorted((node.lid, node.port_guid) for node in nodes) == sorted((h.port.lid, h.port.guid) for h in hosts)
    assert a.sa.get(sa.NodeRecord(node_type=2)).lid == a.port.query().sm_lid
    port = a.sa.get(sa.PortInfoRecord(end_port_lid=hosts[5].port.lid))
    assert bytes(port)[4:68] == bytes(a.mad.get(mad.PortInfo, hosts[5].port.lid))
    assert a.sa.table(sa.NodeRecord(lid=999)) == []
    assert status_of(lambda: a.sa.get(sa.NodeRecord)) == Status.TOO_MANY_RECORDS


def test_a_long_table_arrives_whole_over_a_lossy_fabric(fabric, a):
    for _ in range(19):
        fabric.add_host()
    whole = a.sa.table(PathRecord())
    fabric.faults.drop(mad="sa", chance=0.2)
    assert len(whole) >= 400
    assert a.sa.table(PathRecord(), timeout=30) == whole


def test_what_the_sa_does_not_serve_gets_the_status_for_it(a):
    agent, sm_lid = a.mad.register(mad.MgmtClass.SA), a.port.query().sm_lid
    requests = [
        Mad(3, Method.GET, 0x35, class_version=1),
        Mad(3, 0x14, 0x35),
        Mad(3, Method.GET, 0x99),
        Mad(3, 2, 0x35),
    ]
    assert [agent.send(one, sm_lid, timeout=1).wait().status for one in requests] == [0x04, 0x08, 0x0C, 0x0C]


def test_an_ordinary_ud_qp_can_query_the_sa(a, b):
    pd = a.open().alloc_pd()
    qp, mr = pd.create_qp(hca.QPType.UD, send_cq=pd.context.create_cq(4)), pd.reg_mr(552, hca.Access.LOCAL_WRITE)
    qp.modify(state=hca.QPState.INIT, port_num=1, pkey_index=0, qkey=0x80010000)
    qp.modify(state=hca.QPState.RTR)
    qp.modify(state=hca.QPState.RTS, sq_psn=0)
    mr.buffer[296:] = bytes(Mad.of(Method.GET, PathRecord(slid=a.port.lid, dlid=b.port.lid))).ljust(256, b"\0")
    qp.post_recv(mr[:296])
    qp.post_send(mr[296:], to=pd.create_ah(a.port.query().sm_lid).remote(1, 0x80010000))
    qp.send_cq.wait(2)
    assert Mad.unpack(bytes(mr.buffer[40:296])).record.dgid == b.port.gid


def test_the_client_asks_whoever_has_the_ports_sm_lid(fabric, a, b):
    info = a.mad.get(mad.PortInfo).replace(sm_lid=b.port.lid, state=0, phys_state=0)
    fabric.sm.stop()
    b.mad.register(mad.MgmtClass.DIRECTED_SMP)
    a.mad.register(mad.MgmtClass.DIRECTED_SMP).request(Mad.of(Method.SET, info).along([]))
    foreign = b.mad.register(mad.MgmtClass.SA, [Method.GET], lambda query: foreign.reply(query, PathRecord(dlid=77)))
    assert a.sa.path(b.port.gid).dlid == 77


def test_a_slow_sa_answers_late(fabric, a, b):
    fabric.sa.slow(2)
    a.sa.path(b.port.gid)
    assert fabric.now == pytest.approx(2, abs=1e-3)
    with pytest.raises(hca.Timeout, match="The SA is slow"):
        a.sa.path(b.port.gid, timeout=1)


def test_a_busy_sa_refuses_at_once(fabric, a, b):
    fabric.sa.busy = True
    assert status_of(lambda: a.sa.path(b.port.gid)) == Status.BUSY
    fabric.sa.busy = False
    assert a.sa.path(b.port.gid).dlid == b.port.lid


def test_a_query_outlasts_a_short_silence(fabric, a, b):
    fabric.sa.silent = True
    fabric.call_later(1, setattr, fabric.sa, "silent", False)
    assert a.sa.path(b.port.gid).dlid == b.port.lid
    assert fabric.sa.queries == {"Get(PathRecord)": 5}


def test_a_stopped_sm_takes_the_queued_queries_with_it(fabric, a, b):
    fabric.sa.slow(1)
    fabric.call_later(0.5, fabric.sm.stop)
    with pytest.raises(hca.Timeout, match="SM is not running"):
        a.sa.path(b.port.gid)


def test_a_port_event_drops_the_handle_to_the_sm_for_a_moment(fabric, a, b):
    a.sa.path(b.port.gid)
    fabric.faults.event("sm_change", a)
    with pytest.raises(hca.Refusal) as caught:
        a.sa.query(Method.GET, sa.SAClassPortInfo())
    assert caught.value.errno == errno.EAGAIN
    fabric.run()
    assert a.sa.query(Method.GET, sa.SAClassPortInfo()).wait()[0].class_version == 2


def test_a_port_joins_once_and_leaves_with_its_last_user(fabric, a):
    first, second = a.sa.join(group()), a.sa.join(group())
    assert first.wait() == second.wait()
    first.leave()
    fabric.run()
    assert fabric.sa.groups.members(MGID) == {a.port: JoinState.FULL_MEMBER}
    second.leave()
    fabric.run()
    assert fabric.sa.queries == {"Set(MCMemberRecord)": 1, "Delete(MCMemberRecord)": 1}
    assert (MGID in fabric.sm.groups, leftovers(a)) == (False, [])


def test_a_group_ends_with_its_last_full_member(fabric, a, b):
    with a.sa.join(group()) as owner:
        owner.wait()
        assert b.sa.join(MCMemberRecord(mgid=MGID, join_state=JoinState.NON_MEMBER)).wait().qkey == 7
        assert len(a.sa.table(MCMemberRecord(mgid=MGID))) == 2
    fabric.run()
    assert MGID not in fabric.sm.groups


def test_the_sa_chooses_an_mgid_when_asked(a):
    records = [a.sa.join(group(bytes(16))).wait() for _ in range(2)]
    assert len({record.mgid for record in records}) == len({record.mlid for record in records}) == 2


@pytest.mark.parametrize(
    ("record", "status"),
    [
        (group(qkey=8), Status.REQUEST_INVALID),
        (group(MGID[:-1] + b"x", pkey=0x8005), Status.REQUEST_INVALID),
        (group(MGID[:-1] + b"x", join_state=JoinState.NON_MEMBER), Status.REQUEST_INVALID),
        (group(b"\xfe" * 16), Status.REQUEST_INVALID),
        (MCMemberRecord(mgid=MGID[:-1] + b"x"), Status.INSUFFICIENT_COMPONENTS),
        (MCMemberRecord(mgid=sa.broadcast_mgid(0x8005)), Status.INSUFFICIENT_COMPONENTS),
    ],
)
def test_a_refused_join_leaves_no_group_behind(fabric, a, b, record, status):
    a.sa.join(group()).wait()
    assert status_of(b.sa.join(record).wait) == status
    fabric.run()
    assert (list(fabric.sm.groups), leftovers(b)) == ([MGID], [])


def test_a_port_whose_mtu_is_too_small_cannot_join(fabric):
    host = fabric.add_host(max_mtu=1024)
    assert status_of(host.sa.join(MCMemberRecord(mgid=sa.broadcast_mgid())).wait) == Status.REQUEST_INVALID


def test_leaving_while_the_answer_is_on_its_way_still_leaves(fabric, a):
    hold, calls = fabric.faults.hold(mad="sa", method="GetResp"), []
    membership = a.sa.join(group(), calls.append)
    hold.wait()
    membership.leave()
    hold.release()
    fabric.run()
    assert (calls, fabric.sa.groups.members(MGID), leftovers(a)) == ([], {}, [])


def test_an_sm_restart_ends_a_membership_unless_it_is_to_be_rejoined(fabric, a, b):
    once, kept = a.sa.join(group()), b.sa.join(group(), rejoin=True)
    fabric.run()
    fabric.sm.stop()
    fabric.sm.start()
    fabric.run()
    assert (once.error.errno, kept.error) == (errno.ENETRESET, None)
    assert list(fabric.sa.groups.members(MGID)) == [b.port]


def test_an_answer_from_before_a_restart_is_not_taken_for_a_join(fabric, a):
    hold = fabric.faults.hold(mad="sa", method="GetResp")
    membership = a.sa.join(group())
    hold.wait()
    fabric.sm.stop()
    fabric.sm.start()
    fabric.sleep(0.1)
    hold.release()
    membership.wait()
    assert list(fabric.sa.groups.members(MGID)) == [a.port]
