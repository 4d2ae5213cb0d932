import errno

import pytest
from ipoib_hosts import MODES

import hca_emu as hca
from hca_emu.testing import explore, sweep
from hca_emu.ulp import ipoib, o2ib, rds, srp


def test_srp_moves_blocks_for_more_tasks_than_it_has_credits(fabric, hosts):
    with srp.Target(hosts[0], srq_size=64) as target, srp.Initiator(hosts[1], target.address) as initiator:
        initiator.login()
        blocks = [bytes([number]) * srp.BLOCK_SIZE for number in range(100)]
        for task in [fabric.spawn(initiator.write, number, data) for number, data in enumerate(blocks)]:
            task.join()
        assert initiator.read(0, 100) == b"".join(blocks) == target.disk[: 100 * srp.BLOCK_SIZE]
        with pytest.raises(hca.Refusal, match="CHECK CONDITION"):
            initiator.read(2047, 2)


def test_srp_rejects_a_wrong_port_id_and_the_cm_a_wrong_service(hosts):
    with srp.Target(hosts[0], srq_size=4) as target:
        for wrong, reasons in (({"port_id": bytes(16)}, (28, 0x10003)), ({"service_id": 1}, (8, 0))):
            initiator = srp.Initiator(hosts[1], target.address._replace(**wrong))
            with initiator, pytest.raises(srp.LoginRejected) as rejected:
                initiator.login()
            assert (rejected.value.cm_reason, rejected.value.reason, target.channels) == (*reasons, {})


def test_srp_fails_a_command_when_the_link_goes_and_works_after_a_new_login(fabric, hosts):
    with srp.Target(hosts[0], srq_size=4) as target, srp.Initiator(hosts[1], target.address) as initiator:
        initiator.login()
        hosts[0].link.down()
        with pytest.raises(hca.Refusal, match="RETRY_EXC_ERR"):
            initiator.read(0)
        hosts[0].link.up()
        hosts[0].port.wait_active()
        initiator.login()
        assert (initiator.read(0), target.srq.available) == (bytes(srp.BLOCK_SIZE), 4)


def test_o2ib_streams_one_way_on_returned_credits_without_an_rnr(hosts):
    with o2ib.Network(hosts[0]) as sender, o2ib.Network(hosts[1]) as receiver:
        for number in range(100):
            sender.send(bytes([number]), hosts[1].address)
        assert [receiver.receive(1)[0][0] for _ in range(100)] == list(range(100))
        receiver.send(bytes(o2ib.MAX_PAYLOAD), hosts[0].address)
        assert sender.receive(1) == (bytes(o2ib.MAX_PAYLOAD), receiver.address)
        assert [connection.qp.status().rnr_naks for connection in sender.connections] == [0]


def test_o2ib_tells_its_caller_that_nobody_listens(hosts):
    with o2ib.Network(hosts[0]) as network, pytest.raises(hca.Refusal, match="rejected: reason 8") as refused:
        network.send(b"hello", hosts[1].address)
    assert refused.value.errno == errno.EHOSTUNREACH


@pytest.mark.parametrize("seed", range(4))
def test_rds_delivers_once_and_in_order_both_ways_across_reconnects(seed):
    with hca.Fabric(seed=seed) as fabric:
        ends = [rds.Transport(fabric.add_host()) for _ in range(2)]
        sockets = [end.bind(1) for end in ends]
        fabric.impair(loss=0.2)
        for number in range(150):
            for socket, other in zip(sockets, ends[::-1], strict=True):
                socket.sendmsg(bytes([number]), (other.address, 1))
            fabric.sleep(0.5)
        fabric.impair()
        fabric.sleep(200)
        assert [[data[0] for data, _ in socket.unread] for socket in sockets] == [list(range(150))] * 2
        assert ends[0].resets or ends[1].resets


def test_rds_lends_a_buffer_for_one_rdma_and_drops_a_message_that_reuses_the_key(fabric, hosts):
    lender, writer = (rds.Transport(host).bind(1) for host in hosts)
    lent, source = hosts[0].dma_map(bytearray(4)), hosts[1].dma_map(bytearray(b"data"))
    write = rds.RDMA(hca.Opcode.RDMA_WRITE, source.address, 4, lender.get_mr(lent.pages))
    writer.sendmsg(b"first", (hosts[0].address, 1), write)
    assert (lender.recvmsg(1)[0], lent.buffer) == (b"first", b"data")
    writer.sendmsg(b"again", (hosts[0].address, 1), write)
    writer.sendmsg(b"plain", (hosts[0].address, 1))
    assert (lender.recvmsg(5)[0], writer.transport.discarded) == (b"plain", 1)


def use_ipoib(a, b, mode):
    small = {"mode": mode, "behaviour": ipoib.TODAY._replace(send_slots=4, receive_slots=4)}
    with ipoib.Interface(a, **small) as near, ipoib.Interface(b, **small) as far:
        for interface in (near, far):
            interface.up()
        far.udp(9).join("239.1.1.1")
        near.ping(far.ip, timeout=60)


def use_srp(a, b):
    with srp.Target(a, sq_size=64, srq_size=4) as target, srp.Initiator(b, target.address) as initiator:
        initiator.login()
        initiator.write(0, initiator.read(1))


def use_o2ib(a, b):
    with o2ib.Network(a) as client, o2ib.Network(b) as server:
        client.send(b"hello", b.address)
        server.receive(60)


def use_rds(a, b):
    with rds.Transport(a, receive_slots=4) as lender, rds.Transport(b, receive_slots=4) as writer:
        socket = lender.bind(1)
        with a.dma_map(bytearray(8)) as lent, b.dma_map(bytearray(8)) as source:
            write = rds.RDMA(hca.Opcode.RDMA_WRITE, source.address, 8, socket.get_mr(lent.pages))
            writer.bind(1).sendmsg(b"done", (a.address, 1), write)
            socket.recvmsg(60)


USES = {f"ipoib-{mode}": lambda a, b, mode=mode: use_ipoib(a, b, mode) for mode in MODES}
USES |= {"srp": use_srp, "o2ib": use_o2ib, "rds": use_rds}


@pytest.mark.parametrize("name", USES)
def test_sweeping_a_driver_finds_no_leak(name):
    def run(fabric):
        hosts = fabric.add_host("a"), fabric.add_host("b")
        try:
            USES[name](*hosts)
        finally:
            fabric.run_until_idle()
            for host in hosts:
                assert (host.cm.connections, host.cm.listeners, host.rdma_cm.ids) == ({}, {}, {})
                assert len(host.device.mappings) <= len(host.device.special_qps)
                assert host.memory.used == 0

    result = sweep(run, also=["modify_qp", "posts", "allocations"], expected=(OSError,))
    assert {"create_cq", "create_qp", "modify_qp", "post_send"} <= {point.call for point in result.failed}


@pytest.mark.parametrize("name", USES)
def test_a_driver_survives_other_schedules(name):
    explore(lambda fabric: USES[name](fabric.add_host("a"), fabric.add_host("b")), 20, seed=1)
