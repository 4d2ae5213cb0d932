import errno
import gc
import os
import threading
import weakref

import pytest
from pyverbs import enums
from pyverbs.cq import CQEX, CqInitAttrEx, PollCqAttr
from pyverbs.device import Context, get_device_list
from pyverbs.pd import PD
from pyverbs.pyverbs_error import PyverbsRDMAError
from pyverbs.qp import QPAttr
from pyverbs_endpoint import Endpoint, connected_pair, lines

import hca_emu as hca
from hca_emu.testing import leaks

pytestmark = pytest.mark.filterwarnings("error")


def echo(line):
    end = Endpoint()
    end.meet(line)
    end.post_recv()
    end.post_send(end.received(end.wait()).upper())
    end.wait()


def ask(line, text):
    end = Endpoint()
    end.meet(line)
    end.post_recv(offset=32)
    end.post_send(text)
    return end.received(max(end.wait(), end.wait(), key=lambda wc: wc.opcode))


def converse(fabric):
    ours, theirs = lines(fabric)
    fabric.add_host().spawn(echo, theirs)
    answer = fabric.add_host().run(ask, ours, b"hello")
    fabric.run()
    return answer


def test_two_tasks_that_poll_talk_to_each_other_and_leave_nothing_open(fabric):
    assert converse(fabric) == b"HELLO"
    assert 0 < fabric.now < 0.001
    assert leaks(fabric) == []


def test_each_task_sees_its_own_hosts_devices_only(fabric, monkeypatch):
    monkeypatch.setenv("HCA_EMU_HOST", "node0")
    hosts = [fabric.add_host(device_name=name) for name in ("mlx5_0", "mthca0")]
    names = [host.run(lambda: [device.name for device in get_device_list()]) for host in hosts]
    assert names == [[b"mlx5_0"], [b"mthca0"]]


def test_code_on_no_host_is_told_how_to_get_one(fabric, capfd):
    fabric.add_host()
    with pytest.raises(PyverbsRDMAError):
        Context(name="hca0")
    assert "host.spawn() or host.run()" in capfd.readouterr().err


def test_pyverbs_talks_to_the_python_api(fabric):
    a, b = fabric.add_host(), fabric.add_host()
    ctx = b.open()
    pd, cq = ctx.alloc_pd(), ctx.create_cq(4)
    mr, qp = pd.reg_mr(bytearray(2), hca.Access.LOCAL_WRITE), pd.create_qp(hca.QPType.RC, send_cq=cq)
    end = a.run(Endpoint)
    qp.modify(state=hca.QPState.INIT, port_num=1, pkey_index=0, access=0)
    path = {"av": a.port.lid, "path_mtu": 1024, "rq_psn": 0, "max_dest_rd_atomic": 1, "min_rnr_timer": 1}
    qp.modify(state=hca.QPState.RTR, dest_qp_num=end.qp.qp_num, **path)
    qp.post_recv(mr)
    end.connect(end.address()._replace(lid=b.port.lid, qp_num=qp.qp_num))
    a.spawn(end.post_send, b"hi")
    assert fabric.spawn(cq.wait).join()[0].byte_len == 2
    assert mr.buffer == b"hi"
    a.run(end.wait)


def test_a_wait_for_a_completion_event_lets_time_pass(fabric):
    a, b = connected_pair(fabric)
    b.post_recv()
    b.cq.req_notify()
    fabric.call_later(30, a.post_send, b"late")
    b.host.run(b.channel.get_cq_event, b.cq)
    assert (round(fabric.now), b.received(b.poll())) == (30, b"late")
    a.host.run(a.wait)


@pytest.mark.parametrize("style", ["event", "query", "reopen"])
def test_a_task_can_wait_for_its_port(style):
    def by_event():
        with Context(name="hca0") as context:
            while (event := context.get_async_event()).event_type != enums.IBV_EVENT_PORT_ACTIVE:
                event.ack()

    def by_query():
        with Context(name="hca0") as context:
            while context.query_port(1).state != enums.IBV_PORT_ACTIVE:
                pass

    def by_reopening():
        while Context(name="hca0").query_port(1).state != enums.IBV_PORT_ACTIVE:
            pass

    with hca.Fabric(sm=False) as fabric:
        fabric.sm.start(after=2)
        fabric.add_host().run({"event": by_event, "query": by_query, "reopen": by_reopening}[style])
        assert 2 <= fabric.now < 2.1


def test_an_empty_extended_poll_lets_time_pass(fabric):
    def poll_for_a_second():
        cq = CQEX(Context(name="hca0"), CqInitAttrEx(cqe=4))
        while fabric.now < 1:
            assert cq.start_poll(PollCqAttr()) == errno.ENOENT

    fabric.add_host().run(poll_for_a_second)
    assert fabric.now < 1.1


def test_removing_the_device_ends_a_wait_for_a_completion_event(fabric):
    a, _ = connected_pair(fabric)
    fabric.call_later(1, a.host.device.remove)
    with pytest.raises(PyverbsRDMAError) as raised:
        a.host.run(a.channel.get_cq_event, a.cq)
    assert raised.value.error_code == errno.EIO


def test_a_refusal_reaches_the_code_as_an_errno_and_the_test_in_words(fabric):
    def skip_init():
        Endpoint().qp.modify(QPAttr(qp_state=enums.IBV_QPS_RTS), enums.IBV_QP_STATE)

    with pytest.raises(PyverbsRDMAError, match="from RESET to RTS") as raised:
        fabric.add_host().run(skip_init)
    assert raised.value.error_code == errno.EINVAL


def test_a_failed_completion_is_explained(fabric):
    a, _ = connected_pair(fabric)
    a.peer = a.peer._replace(rkey=0x7777)
    a.post(8, enums.IBV_WR_RDMA_WRITE)
    with pytest.raises(AssertionError, match=r"(?s)REM_ACCESS_ERR.*0x7777"):
        a.host.run(a.wait)


@pytest.mark.parametrize("verb", ["create_qp", "post_recv"])
def test_faults_fail_its_calls(fabric, verb):
    fabric.faults.fail(verb, errno.ENOMEM)
    with pytest.raises(PyverbsRDMAError) as raised:
        fabric.add_host().run(lambda: echo(lines(fabric)[0]._replace(hear=lambda: Endpoint().address())))
    assert raised.value.error_code == errno.ENOMEM


def test_an_exception_in_a_hook_ends_the_task_even_if_the_code_swallows_the_errno(fabric):
    def swallow():
        with Context(name="hca0") as context, pytest.raises(PyverbsRDMAError):
            PD(context)

    def hook(call):
        assert call.name != "alloc_pd", "not now"

    fabric.hooks.calls.append(hook)
    with pytest.raises(AssertionError, match="not now"):
        fabric.add_host().run(swallow)


def test_a_timeout_ends_a_poll_loop(fabric):
    a, _ = connected_pair(fabric)

    def impatient():
        with fabric.timeout(2):
            a.wait()

    with pytest.raises(hca.Timeout, match="waited 2 s for a completion"):
        a.host.run(impatient)


def test_closing_a_cq_under_a_task_that_polls_it_gives_that_task_an_error(fabric):
    a, _ = connected_pair(fabric)
    poller = a.host.spawn(a.wait)
    fabric.call_later(1, a.cq.close)
    with pytest.raises(PyverbsRDMAError):
        poller.join()


def test_garbage_is_destroyed_without_letting_other_tasks_run(fabric):
    host, switched = fabric.add_host(), []

    def make_garbage():
        end = Endpoint()
        end.itself = end
        del end
        fabric.hooks.calls.append(lambda call: switched.append(not fabric.scheduler.in_callback))
        gc.collect()
        return len(host.device.contexts)

    assert host.run(make_garbage) == 0
    assert switched
    assert not any(switched)


def test_objects_that_outlive_their_fabric_refuse_work_and_close_quietly(fabric):
    with hca.Fabric() as earlier:
        a, b = connected_pair(earlier)
    host = fabric.add_host()
    for use in (a.poll, a.post_recv, a.address, a.cq.req_notify, lambda: PD(a.context), a.context.get_async_event):
        for call in (use, lambda use=use: host.run(use)):
            with pytest.raises(PyverbsRDMAError):
                call()
    host.run(a.context.close)
    closer = threading.Thread(target=b.context.close)
    closer.start()
    closer.join()
    assert converse(fabric) == b"HELLO"


def test_two_fabrics_can_be_open_at_once(fabric):
    a, b = connected_pair(fabric)
    with hca.Fabric() as other:
        assert converse(other) == b"HELLO"
    b.post_recv()
    a.post_send(b"still")
    assert b.received(b.host.run(b.wait)) == b"still"
    a.host.run(a.wait)


def test_many_fabrics_in_a_row_leave_no_thread_descriptor_or_fabric_behind():
    def footprint():
        gc.collect()
        return threading.active_count(), len(os.listdir("/proc/self/fd")), gc.isenabled()

    before, fabrics = footprint(), weakref.WeakSet()
    for _ in range(20):
        with hca.Fabric() as fabric:
            fabrics.add(fabric)
            a, b = connected_pair(fabric)
            a.host.spawn(a.wait)
            b.host.spawn(b.channel.get_cq_event, b.cq)
            fabric.sleep(0.001)
            a.host.spawn(Endpoint)
    del fabric, a, b
    assert footprint() == before
    assert not fabrics
