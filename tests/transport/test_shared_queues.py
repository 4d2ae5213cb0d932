import pytest
from transport.rig import EVERYTHING, End, outcomes, statuses

from hca_emu import EventType, QPState, QPType


def two_senders(fabric, qp_type=QPType.RC, **overrides):
    server = End(fabric.add_host(), qp_type, srq=8)
    clients, qps = [End(fabric.add_host(), qp_type) for _ in range(2)], [server.qp, server.new_qp(qp_type)]
    for client, qp in zip(clients, qps, strict=True):
        fabric.connect(client.qp, qp, **overrides)
    return server, clients, qps


@pytest.mark.parametrize("qp_type", [QPType.RC, QPType.UC, QPType.UD])
def test_qps_take_receives_from_their_srq_in_turn_however_often_it_is_refilled(fabric, qp_type):
    server, clients, qps = two_senders(fabric, qp_type)
    for number in range(40):
        client, qp = clients[number % 2], qps[number % 2]
        server.srq.post_recv(server.mr, wr_id=number)
        client.qp.post_send(b"x", to=client.to(server)._replace(qp_num=qp.qp_num) if qp_type is QPType.UD else None)
        assert [(wc.wr_id, wc.qp_num, wc.ok) for wc in server.received()] == [(number, qp.qp_num, True)]


def test_the_limit_fires_once_when_fewer_are_left(fabric):
    server, (client, _), _ = two_senders(fabric)
    for _ in range(5):
        server.srq.post_recv(server.mr)
    server.srq.arm(3)
    seen = []
    for _ in range(4):
        client.qp.post_send(b"x")
        seen.append(server.events())
    assert seen == [[], [], [(EventType.SRQ_LIMIT_REACHED, server.srq)], []]
    assert server.srq.limit == 0


def test_a_broken_qp_flushes_the_receive_it_had_begun_and_leaves_the_rest_to_others(fabric):
    server, clients, qps = two_senders(fabric, path_mtu=256)
    for wr_id in (1, 2):
        server.srq.post_recv(server.mr, wr_id=wr_id)
    fabric.impair(delay=1e-9)  # so that packets go one by one
    clients[0].qp.post_send(clients[0].fill(bytes(5000)))
    fabric.run_until(lambda: not server.untouched)
    qps[0].modify(state=QPState.ERR)
    clients[1].qp.post_send(b"x")
    assert outcomes(server.received()) == [(1, "WR_FLUSH_ERR"), (2, "SUCCESS")]
    assert server.events() == [(EventType.QP_LAST_WQE_REACHED, qps[0])]


def test_closing_a_qp_frees_the_srq_slots_of_its_unpolled_completions(fabric):
    server, (client, _), _ = two_senders(fabric)
    for _ in range(8):
        server.srq.post_recv(server.mr)
        client.qp.post_send(b"x")
    client.sent()
    server.qp.close()
    for _ in range(8):
        server.srq.post_recv(server.mr)
    assert (server.received(), server.srq.available) == ([], 8)


def test_one_xrc_connection_reaches_every_srq_of_its_domain_and_no_other(fabric):
    client, host = End(fabric.add_host(), QPType.XRC_SEND), fabric.add_host()
    servers = [End(host) for _ in range(3)]
    domains = [end.ctx.open_xrcd(key) for end, key in zip(servers, ["ours", "ours", "other"], strict=True)]
    srqs = [end.pd.create_srq(4, xrcd=xrcd, cq=end.recv_cq) for end, xrcd in zip(servers, domains, strict=True)]
    fabric.connect(client.qp, domains[0].create_qp())
    window = servers[1].pd.reg_mr(4, EVERYTHING)
    client.qp.post_write(b"rdma", window.remote(), srq_num=srqs[1].number)
    for end, srq in zip(servers, srqs, strict=True):
        srq.post_recv(end.mr)
        client.qp.post_send(b"x", srq_num=srq.number)
    assert statuses(client.sent()) == ["SUCCESS"] * 3 + ["REM_INV_REQ_ERR"]
    assert ([len(end.received()) for end in servers], window.buffer) == ([1, 1, 0], b"rdma")
