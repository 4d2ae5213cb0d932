import errno
import mmap

import pytest
from endpoints import End

import hca_emu as hca
from hca_emu import Access, EventType, QPState, QPType


def test_a_wrong_destroy_order_is_refused_and_names_the_users(end):
    for busy, user in ((end.pd, end.mr), (end.cq, end.qp), (end.channel, end.cq)):
        with pytest.raises(hca.BusyError, match=str(user)) as caught:
            busy.close()
        assert caught.value.errno == errno.EBUSY
        assert not busy.closed
    for resource in (end.qp, end.mr, end.cq, end.channel, end.pd) * 2:
        resource.close()
    assert not end.ctx.resources


def test_leaving_a_with_block_closes_users_first(end):
    with end.pd:
        pass
    assert (end.qp.closed, end.mr.closed, end.cq.closed) == (True, True, False)


@pytest.mark.parametrize("closing", ["mr", "ctx", "fabric"])
def test_a_registered_buffer_cannot_be_resized_until_released(fabric, end, closing):
    with pytest.raises(BufferError):
        end.buffer.clear()
    getattr(end, closing, fabric).close()
    end.buffer.clear()


def test_a_refused_registration_lets_go_of_the_buffer(fabric):
    pd = fabric.add_host(max_mr=1).open().alloc_pd()
    pd.reg_mr(1)
    with mmap.mmap(-1, 4096) as memory, pytest.raises(hca.ExhaustedError):
        pd.reg_mr(memory)


def test_a_message_that_arrived_is_in_its_buffer_after_deregistration(fabric, pair):
    a, b = pair
    b.qp.post_recv(b.mr)
    a.qp.post_send(b"in time")
    fabric.run()
    b.mr.close()
    assert b.buffer.startswith(b"in time")
    assert b.cq.poll()[0].ok


@pytest.mark.parametrize("profile", ["generic", "mthca", "mlx5"])
def test_a_dying_process_returns_everything_to_the_pools(fabric, profile):
    host = fabric.add_host(profile=profile)
    before = host.device.pools.use()
    process = host.add_process("victim")
    ctx = host.open(process=process)
    pd, cq = ctx.alloc_pd(), ctx.create_cq(8)
    cq.resize(500)
    pd.create_qp(QPType.UD, send_cq=cq, srq=pd.create_srq(4)).attach_mcast(b"\xff" * 16, 0xC001)
    pd.reg_mr(100_000).rereg(bytearray(5), pd=ctx.alloc_pd())
    pd.create_ah(1)
    process.close()
    assert host.device.pools.use() == before


def test_closing_waits_for_events_to_be_acknowledged(fabric, pair):
    a, _ = pair
    a.qp.modify(state=QPState.SQD, en_sqd_async_notify=True)
    event = a.ctx.get_async_event()
    assert (event.type, event.element) == (EventType.SQ_DRAINED, a.qp)
    with pytest.raises(hca.Deadlock, match="to be acknowledged"):
        a.qp.close()
    fabric.call_later(1, event.ack)
    a.qp.close()
    assert a.qp.closed


def test_unread_events_and_completions_go_with_their_qp(fabric, pair):
    a, b = pair
    a.qp.post_write(b"x", b.mr.remote(10**6))
    fabric.run()
    a.qp.close()
    b.qp.close()
    assert (b.events(), a.cq.poll()) == ([], [])


def test_a_failed_device_gives_eio_and_can_still_be_cleaned_up(pair):
    a, b = pair
    b.host.device.fail()
    assert b.events()[0] == (EventType.DEVICE_FATAL, b.host.device)
    with pytest.raises(hca.DeviceError, match=f"Still held on it: .*{b.qp}"):
        b.ctx.alloc_pd()
    a.qp.post_send(b"x")
    assert a.statuses() == [hca.WCStatus.RETRY_EXC_ERR]
    b.qp.close()


def test_after_hot_removal_even_closing_gives_eio(end):
    end.host.device.remove()
    with pytest.raises(hca.DeviceError, match="was removed"):
        end.mr.close()
    end.buffer.clear()
    with pytest.raises(OSError, match="ENODEV"):
        end.host.open()
    end.ctx.close()


@pytest.mark.parametrize("closing", ["ctx", "fabric"])
def test_no_verb_works_on_a_closed_object(fabric, closing):
    e = End(fabric, "e")
    srq, dm, sge = e.pd.create_srq(1), e.ctx.alloc_dm(8), e.mr[:8]
    getattr(e, closing, fabric).close()
    for verb in (
        e.ctx.alloc_pd,
        e.ctx.query_port,
        e.ctx.get_async_event,
        e.cq.poll,
        e.cq.wait,
        e.cq.req_notify,
        e.channel.get_event,
        e.qp.query,
        e.qp.status,
        e.qp.modify,
        e.mr.rereg,
        e.mr.remote,
        srq.post_recv,
        dm.read,
        lambda: e.qp.post_send(sge),
        lambda: e.qp.post_recv(sge),
        lambda: e.pd.reg_mr(8, Access.NONE),
        lambda: fabric.connect(e.qp, e.qp),
    ):
        with pytest.raises(hca.ClosedError):
            verb()
    assert "closed" in repr(e.qp)


def test_a_closed_fabric_refuses_everything_but_its_clock(fabric, end):
    fabric.sleep(2)
    fabric.close()
    for call in (fabric.add_host, fabric.run, fabric.impair, end.host.open, end.host.link.down, end.host.port.query):
        with pytest.raises(hca.ClosedError):
            call()
    assert fabric.now == 2
