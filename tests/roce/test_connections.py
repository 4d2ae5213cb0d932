"""rdma_cm with no SA."""

import errno

import pytest

import hca_emu as hca
from hca_emu.core.rdmacm import CMError, CMEventType, PortSpace


@pytest.fixture
def hosts(fabric):
    return fabric.add_host("client"), fabric.add_host("server")


def establish(fabric, client, server, address):
    listener = server.rdma_cm.listen(7471)

    def serve():
        request = listener.get_request()
        request.accept()
        return request

    passive = fabric.spawn(serve)
    return client.rdma_cm.connect(address, 7471), passive.join()


def carries_data(active, passive):
    region = passive.qp.pd.reg_mr(8)
    passive.qp.post_recv(region)
    active.qp.post_send(b"payload!")
    return active.qp.send_cq.wait()[0].ok and passive.qp.recv_cq.wait()[0].ok and bytes(region.buffer) == b"payload!"


@pytest.mark.parametrize(
    ("address", "slot"), [("127.0.10.2", 3), ("::ffff:127.0.10.2", 3), ("fe80::e3:caff:fe00:2", 1), ("fd00::2", 5)]
)
def test_a_connection_uses_the_v2_gids_of_its_addresses(fabric, hosts, address, slot):
    for number, host in enumerate(hosts, 1):
        host.port.netdev.add_address(f"fd00::{number}")
    active, passive = establish(fabric, *hosts, address)
    for one, other in ((active, passive), (passive, active)):
        av = one.qp.query().av
        assert (av.sgid_index, av.dgid, av.dlid) == (slot, other.qp.context.query_gid(1, slot), 0)
        assert carries_data(one, other)


@pytest.mark.parametrize("address", ["127.0.0.1", "::1", "127.0.10.1"])
def test_a_host_connects_to_itself(fabric, hosts, address):
    assert carries_data(*establish(fabric, hosts[0], hosts[0], address))


def test_a_lost_reply_is_sent_again(fabric, hosts):
    fabric.faults.add("drop mad=cm.REP nth=1")
    assert carries_data(*establish(fabric, *hosts, hosts[1].address))


def test_an_address_that_nobody_has_times_out(fabric, hosts):
    with pytest.raises(CMError, match="no port has it") as failure:
        hosts[0].rdma_cm.connect("10.9.9.9", 7471)
    assert (failure.value.errno, fabric.now) == (errno.ETIMEDOUT, 2)


@pytest.mark.parametrize("flapping", [0, 1])
def test_resolution_waits_out_a_flap(fabric, hosts, flapping):
    hosts[flapping].link.down()
    fabric.call_later(0.5, hosts[flapping].link.up)
    assert carries_data(*establish(fabric, *hosts, hosts[1].address))


def test_a_connection_outlives_a_flap_and_ends_in_order(fabric, hosts):
    active, passive = establish(fabric, *hosts, hosts[1].address)
    hosts[0].link.down(), hosts[0].link.up()
    assert carries_data(active, passive)
    active.disconnect()
    passive.expect(CMEventType.DISCONNECTED, timeout=1)
    passive.disconnect()
    assert active.expect(CMEventType.DISCONNECTED, timeout=1).status == 0


def test_a_group_is_its_ip_address(hosts):
    ids = [host.rdma_cm.create_id(space=PortSpace.UDP) for host in hosts]
    for host, cm_id in zip(hosts, ids, strict=True):
        cm_id.bind(host.address)
        cm_id.create_qp()
        cm_id.join_multicast("239.1.1.1")
    (sender, receiver), joined = ids, ids[0].event
    assert joined.av.dgid == bytes(10) + bytes([0xFF, 0xFF, 239, 1, 1, 1])
    region = receiver.qp.pd.reg_mr(64)
    receiver.qp.post_recv(region)
    sender.qp.post_send(b"all", to=sender.qp.pd.create_ah(joined.av).remote(joined.qp_num, joined.qkey))
    assert receiver.qp.recv_cq.wait()[0].ok
    assert region.buffer[36:43] == bytes([239, 1, 1, 1]) + b"all"
    with pytest.raises(hca.Refusal, match="no SA to choose a group"):
        sender.join_multicast("0.0.0.0")
