import pytest
from transport.rig import BLANK, End, ends, outcomes, pair, pattern, statuses

import hca_emu as hca
from hca_emu import GRH_SIZE, SGE, QPState, QPType, RemoteAddress, WCFlags

GROUP = bytes.fromhex("ff12401bffff00000000000000000001")


def test_uc_drops_what_finds_no_receive_or_key_and_tells_nobody(fabric):
    a, b = pair(fabric, QPType.UC)
    a.qp.post_send(b"lost")
    a.qp.post_write(b"lost", RemoteAddress(b.mr.iova, 0xBAD))
    assert (statuses(a.sent()), b.untouched) == (["SUCCESS"] * 2, True)
    b.qp.post_recv(b.mr)
    a.qp.post_send(b"kept")
    assert [wc.byte_len for wc in b.received()] == [4]
    assert a.qp.status().requests_dropped == 2


def test_uc_under_loss_delivers_some_messages_and_each_of_them_whole(fabric):
    a, b = pair(fabric, QPType.UC, path_mtu=256)
    fabric.impair(loss=0.1)
    for number in range(16):
        b.qp.post_recv(b.mr[number * 1000 : (number + 1) * 1000], wr_id=number)
        a.qp.post_send(a.fill(pattern(1000, number), at=number * 1000), imm=number)
    delivered = b.received()
    assert 0 < len(delivered) < 16
    assert [wc.wr_id for wc in delivered] == list(range(len(delivered)))
    for wc in delivered:
        assert b.memory[wc.wr_id * 1000 : (wc.wr_id + 1) * 1000] == pattern(1000, wc.imm)


@pytest.mark.parametrize("qp_type", [QPType.UC, QPType.UD])
def test_a_send_error_stops_only_the_send_queue_until_it_is_recovered(fabric, qp_type):
    a, b = pair(fabric, qp_type)
    there, back = (a.to(b), b.to(a)) if qp_type is QPType.UD else (None, None)
    for end in (a, b):
        end.qp.post_recv(end.mr[64:])
    a.qp.post_send(SGE(a.mr.iova, 8, 0xBAD00), to=there, wr_id=1)
    a.qp.post_send(b"x", to=there, wr_id=2)
    assert (outcomes(a.sent()), a.qp.state) == ([(1, "LOC_PROT_ERR"), (2, "WR_FLUSH_ERR")], QPState.SQE)
    b.qp.post_send(b"x", to=back)
    assert statuses(a.received()) == ["SUCCESS"]
    a.qp.modify(state=QPState.RTS)
    a.qp.post_send(b"x", to=there)
    assert statuses(a.sent() + b.received()) == ["SUCCESS"] * 2


def test_uc_cannot_read(fabric):
    a, b = pair(fabric, QPType.UC)
    a.qp.post_read(a.mr[:8], b.mr.remote())
    assert statuses(a.sent()) == ["LOC_QP_OP_ERR"]


def test_a_global_datagram_brings_a_grh_that_leads_back(fabric):
    a, b = pair(fabric, QPType.UD)
    for end in (a, b):
        end.qp.post_recv(end.mr)
    a.qp.post_send(b"ping", to=a.to(b, dgid=b.host.port.gid, sl=3, traffic_class=5, flow_label=6, hop_limit=7))
    [wc] = b.received()
    assert (wc.flags, wc.src_qp, wc.slid, wc.sl) == (WCFlags.GRH, a.qp.qp_num, a.host.port.lid, 3)
    assert b.memory[:44] == bytes.fromhex("60500006001c1b07") + a.host.port.gid + b.host.port.gid + b"ping"
    b.qp.post_send(b"pong", to=b.pd.create_ah_from_wc(wc, b.memory).remote(wc.src_qp, hca.DEFAULT_QKEY))
    assert statuses(a.received()) == ["SUCCESS"]


@pytest.mark.parametrize(("qkey", "delivered"), [(hca.DEFAULT_QKEY + 1, 0), (0x8000_0000, 1)])
def test_a_wrong_qkey_is_counted_and_one_with_the_top_bit_means_the_senders_own(fabric, qkey, delivered):
    a, b = pair(fabric, QPType.UD)
    b.qp.post_recv(b.mr)
    a.qp.post_send(b"x", to=a.to(b, qkey))
    assert len(b.received()) == delivered
    assert b.ctx.query_port().qkey_violation_count == 1 - delivered


@pytest.mark.parametrize(("size", "status"), [(4096, "SUCCESS"), (4097, "LOC_LEN_ERR")])
def test_a_datagram_must_fit_the_mtu(fabric, size, status):
    a, b = pair(fabric, QPType.UD)
    b.qp.post_recv(b.mr)
    a.qp.post_send(a.fill(pattern(size)), to=a.to(b))
    assert statuses(a.sent()) == [status]
    assert b.untouched or b.memory[GRH_SIZE : GRH_SIZE + size + 1] == pattern(4096) + bytes([BLANK])


def test_a_datagram_does_not_wait_for_a_receive(fabric):
    a, b = pair(fabric, QPType.UD)
    a.qp.post_send(b"x", to=a.to(b))
    a.sent()
    b.qp.post_recv(b.mr)
    assert b.received() == []


def test_multicast_reaches_the_qps_that_are_attached_on_ports_that_have_joined(fabric):
    sender, member, only_attached, only_joined = everyone = [End(fabric.add_host(), QPType.UD) for _ in range(4)]
    for end in (sender, member, only_joined):
        mlid = fabric.sm.join(end.host.port, GROUP)
    for end in everyone:
        fabric.connect(end.qp, end.qp)
        end.qp.post_recv(end.mr)
    for end in (sender, member, only_attached):
        end.qp.attach_mcast(GROUP, mlid)
    group = sender.pd.create_ah(hca.AddressVector(mlid, dgid=GROUP)).remote(hca.MULTICAST_QPN, hca.DEFAULT_QKEY)
    sender.qp.post_send(b"all", to=group)
    assert [len(end.received()) for end in everyone] == [1, 1, 0, 0]
    assert member.memory[24:43] == GROUP + b"all"


def test_qp1_takes_any_partition_of_its_port_and_says_which(fabric):
    a, b = ends(fabric, QPType.GSI)
    a.host.port.set_pkeys([0xFFFF, 0x8005])
    b.host.port.set_pkeys([0xFFFF, 0x8004, 0x0005])
    fabric.connect(a.qp, b.qp)
    b.qp.post_recv(b.mr)
    a.qp.post_send(b"mad", to=a.to(b, 0x8001_0000)._replace(pkey_index=1))
    assert [(wc.qp_num, wc.src_qp, wc.pkey_index) for wc in b.received()] == [(1, 1, 2)]


def test_qp0_sends_on_a_port_in_init_and_other_qps_cannot():
    with hca.Fabric(sm=False) as fabric:
        host = fabric.add_host()
        drops = []
        for qp_type in (QPType.SMI, QPType.GSI):
            end = End(host, qp_type)
            end.qp.modify(state=QPState.INIT, pkey_index=0, qkey=0)
            end.qp.modify(state=QPState.RTR)
            end.qp.modify(state=QPState.RTS, sq_psn=0)
            end.qp.post_send(b"mad", to=end.pd.create_ah(5).remote(end.qp.qp_num, 0))
            end.sent()
            drops.append(end.qp.status().last_drop)
        assert "switch0 had no route to LID 5" in drops[0]
        assert "was INIT, so the packet could not leave" in drops[1]
