import gc
import select

import pytest
from endpoints import End, connected

import hca_emu as hca


def test_tasks_interleave_by_time_and_then_by_order(fabric):
    seen = []

    def tick(name, period):
        for _ in range(2):
            fabric.sleep(period)
            seen.append((fabric.now, name))

    fabric.spawn(tick, "slow", 30)
    fabric.spawn(tick, "quick", 15)
    fabric.run()
    assert seen == [(15, "quick"), (30, "slow"), (30, "quick"), (60, "slow")]


def test_an_async_function_is_refused_and_not_skipped(fabric):
    async def server():
        pass

    with pytest.raises(TypeError, match="task server never ran"):
        fabric.spawn(server).join()


def test_join_gives_the_result_or_the_exception(fabric):
    assert fabric.spawn(lambda: fabric.sleep(1) or 7).join() == 7
    with pytest.raises(ZeroDivisionError):
        fabric.spawn(lambda: 1 / 0).join()
    fabric.run()


@pytest.mark.parametrize("start", ["spawn", "call_later"])
def test_an_exception_reaches_the_main_flow_at_once(fabric, start):
    def explode():
        raise KeyError("boom")

    bystander = fabric.spawn(fabric.sleep, 10)
    fabric.spawn(explode) if start == "spawn" else fabric.call_later(0, explode)
    with pytest.raises(KeyError, match="boom"):
        fabric.sleep(5)
    assert fabric.now == 0
    fabric.run()
    assert bystander.done


def test_cancel_and_close_unwind_tasks():
    unwound = []

    def sleeper(name):
        try:
            fabric.sleep(100)
        finally:
            unwound.append((name, fabric.now))

    with hca.Fabric() as fabric:
        first = fabric.spawn(sleeper, "cancelled")
        fabric.spawn(sleeper, "closed")
        fabric.call_later(1, first.cancel)
        fabric.sleep(2)
        fabric.spawn(sleeper, "never started")
    assert unwound == [("cancelled", 1), ("closed", 2)]


def test_a_timeout_block_interrupts_any_wait_and_only_inside_it(fabric):
    with pytest.raises(hca.Timeout, match="waited 3 s for an item from jobs"), fabric.timeout(3):
        fabric.queue("jobs").get()
    with fabric.timeout(3):
        fabric.sleep(1)
    fabric.sleep(10)
    assert fabric.now == 14


def test_a_lock_goes_in_order_and_skips_a_waiter_that_gave_up(fabric):
    lock, order = fabric.lock(), []

    def hold(name):
        with lock:
            order.append((name, fabric.now))
            fabric.sleep(2)

    def give_up():
        with pytest.raises(hca.Timeout, match="held by first"):
            lock.acquire(timeout=1)

    fabric.spawn(hold, 1, name="first")
    fabric.spawn(give_up)
    fabric.spawn(hold, 2)
    fabric.spawn(hold, 3)
    fabric.run()
    assert order == [(1, 0), (2, 2), (3, 4)]


def test_a_full_queue_holds_back_its_producer(fabric):
    queue = fabric.queue(maxsize=1)
    producer = fabric.spawn(lambda: [queue.put(item) or fabric.now for item in "abc"])
    assert [fabric.sleep(1) or queue.get() for _ in range(3)] == list("abc")
    assert producer.join() == [0, 1, 2]


def test_a_deadlock_says_who_waits_for_what(fabric):
    locks = fabric.lock("left"), fabric.lock("right")

    def take(first, second):
        with first:
            fabric.sleep(1)
            second.acquire()

    fabric.spawn(take, *locks, name="one")
    fabric.spawn(take, *locks[::-1], name="two")
    with pytest.raises(hca.Deadlock, match=r"one waits for right, held by two.\s+two waits for left, held by one"):
        fabric.run()


def test_a_daemon_neither_holds_up_run_nor_hides_a_deadlock(fabric):
    def heartbeat():
        while True:
            fabric.sleep(10)

    fabric.spawn(heartbeat, daemon=True)
    fabric.spawn(fabric.sleep, 25)
    fabric.run()
    fabric.run_until_idle()
    assert fabric.now == 25
    with pytest.raises(hca.Deadlock, match="ready to be set"):
        fabric.event("ready").wait()


def spin(cq):
    while not (found := cq.poll()):
        pass
    return found


@pytest.mark.parametrize("wait", [lambda f, cq: cq.wait(), lambda f, cq: spin(cq), lambda f, cq: f.run_until(cq.poll)])
def test_endless_rnr_retries_end_in_a_deadlock_that_says_why(fabric, pair, wait):
    a, b = pair
    a.qp.post_send(b"x")
    with pytest.raises(hca.Deadlock, match=r"rnr_retry=7 .* at b had no receive posted"):
        wait(fabric, a.cq)
    b.qp.post_recv(b.mr)
    assert a.statuses() == [hca.WCStatus.SUCCESS]


def test_endless_retries_count_as_idle_but_wait_for_a_late_receive(fabric, pair):
    a, b = pair
    a.qp.post_send(b"x")
    fabric.run_until_idle()
    fabric.call_later(90, b.qp.post_recv, b.mr)
    assert spin(a.cq)[0].ok


def test_a_long_lossy_transfer_is_not_taken_for_a_deadlock(fabric):
    a, b = connected(fabric, path_mtu=256)
    source, target = a.pd.reg_mr(bytearray(b"z") * 2**20), b.pd.reg_mr(2**20, hca.Access.ALL)
    fabric.impair(loss=0.001)
    a.qp.post_write(source, target.remote())
    assert a.cq.wait()[0].ok
    assert target.buffer == source.buffer


def test_one_empty_poll_barely_moves_time_and_a_spin_wakes_on_time(fabric, pair):
    a, b = pair
    assert b.cq.poll() == []
    assert fabric.now < 1e-6
    b.qp.post_recv(b.mr)
    fabric.call_later(45, a.qp.post_send, b"x")
    assert spin(b.cq)[0].ok
    assert fabric.now == pytest.approx(45, abs=1e-4)
    with pytest.raises(hca.Deadlock, match="a completion on CQ"):
        spin(b.cq)


def test_a_wait_that_times_out_loses_nothing(pair):
    a, b = pair
    a.qp.post_write(b"x", b.mr.remote(), wr_id=9)
    with pytest.raises(hca.Timeout, match="1 of 2"):
        a.cq.wait(2, timeout=1)
    assert [wc.wr_id for wc in a.cq.poll()] == [9]


def test_run_until_stops_at_the_step_that_makes_it_true(fabric, pair):
    a, b = pair
    a.qp.post_write(b"x", b.mr.remote())
    fabric.run_until(lambda: a.cq.pending, timeout=60)
    assert fabric.now < 1e-3
    with pytest.raises(hca.Timeout):
        fabric.run_until(lambda: False, timeout=1)
    assert not fabric.step()


def test_callbacks_cannot_block_and_tasks_cannot_drive(fabric):
    fabric.call_later(1, fabric.sleep, 1)
    with pytest.raises(RuntimeError, match="a callback cannot wait"):
        fabric.run()
    with pytest.raises(RuntimeError, match="for the main flow"):
        fabric.spawn(fabric.run).join()


def test_closing_a_cq_wakes_its_waiter(fabric, end):
    cq = end.ctx.create_cq(1)
    fabric.call_later(1, cq.close)
    with pytest.raises(hca.ClosedError):
        cq.wait()


def test_a_seed_fixes_the_run_whatever_is_collected():
    def times(seed, collect):
        with hca.Fabric(seed=seed) as fabric:
            a, b = connected(fabric)
            fabric.impair(loss=0.2, delay=0.3)
            stamps = []
            for _ in range(5):
                a.qp.post_write(a.pd.reg_mr(8192), b.mr.remote())
                collect()
                stamps.append((a.cq.wait()[0], fabric.now_ns))
            return stamps

    assert times(1, gc.collect) == times(1, int) != times(2, int)


def test_a_live_fabric_runs_its_sm_and_tasks_from_a_select_loop():
    with hca.Fabric(live=True, sm=False) as fabric:
        end = End(fabric, "a")
        fabric.sm.start(after=0.01)
        task = fabric.spawn(end.host.port.wait_active)
        while not task.done:
            select.select([], [], [], max(fabric.scheduler.next_deadline() - fabric.now_ns, 0) / 1e9)
            fabric.scheduler.run_due()
        assert end.events()[-1] == (hca.EventType.PORT_ACTIVE, end.host.port)


def test_thousands_of_tasks_that_start_one_after_another_do_not_deepen_the_stack(fabric):
    tasks = [fabric.spawn(fabric.sleep, 1) for _ in range(3000)]
    fabric.run()
    assert all(task.done for task in tasks)
    assert fabric.now == 1
