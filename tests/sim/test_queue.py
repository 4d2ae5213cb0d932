"""fabric.queue() can stand in for queue.Queue."""

import queue

import pytest

import hca_emu as hca


@pytest.fixture(params=["ours", "the library's"])
def either(request, fabric):
    return fabric.queue(maxsize=1) if request.param == "ours" else queue.Queue(maxsize=1)


def test_it_is_true_and_knows_its_size(either):
    assert (bool(either), either.empty(), either.full(), either.qsize()) == (True, True, False, 0)
    either.put_nowait("job")
    assert (bool(either), either.empty(), either.full(), either.qsize()) == (True, False, True, 1)
    assert either.get_nowait() == "job"


def test_it_raises_empty_and_full(either):
    for get in (either.get_nowait, lambda: either.get(False), lambda: either.get(True, 0.001)):
        with pytest.raises(queue.Empty):
            get()
    either.put(1)
    for put in (either.put_nowait, lambda item: either.put(item, False), lambda item: either.put(item, timeout=0.001)):
        with pytest.raises(queue.Full):
            put(2)
    assert either.qsize() == 1


def test_a_wait_that_times_out_is_also_a_timeout(fabric):
    with pytest.raises(hca.Timeout, match="waited 2 s for an item from jobs"):
        fabric.queue("jobs").get(timeout=2)


def test_a_timeout_is_not_taken_for_block(fabric):
    with pytest.raises(TypeError, match="timeout=SECONDS"):
        fabric.queue().get(5)


def test_join_waits_for_task_done(fabric):
    jobs, began = fabric.queue(), fabric.now
    jobs.put("job")
    fabric.call_later(3, jobs.task_done)
    jobs.join()
    assert fabric.now - began == pytest.approx(3)
    with pytest.raises(ValueError, match="more often"):
        jobs.task_done()
