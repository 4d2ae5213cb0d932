import itertools
import os
import subprocess
import sys
from pathlib import Path

import corpus
import pytest

import hca_emu as hca
from hca_emu.explore import search
from hca_emu.testing import Diverged, Endpoint, Hang, Pair, ScheduleFailed, TokenError, explore, replay


def failure_of(test, *args, **keywords):
    with pytest.raises(ScheduleFailed) as caught:
        explore(test, *args, **keywords)
    return caught.value


def three_tasks(fabric, names="abc"):
    order = []
    for name in names:
        fabric.spawn(order.append, name, name=name)
    fabric.run()
    return "".join(order)


def not_backwards(fabric):
    assert three_tasks(fabric) != "cba"


def test_a_small_space_is_searched_exhaustively():
    orders = set()
    coverage = explore(lambda fabric: orders.add(three_tasks(fabric, "abcde")))
    assert orders == set(map("".join, itertools.permutations("abcde")))
    assert coverage.exhaustive
    assert "exhaustively" in str(coverage)


def test_every_interleaving_of_two_tasks_calls_is_tried():
    orders = set()

    def test(fabric):
        order = []

        def work(name):
            order.append(name)
            with fabric.lock():
                order.append(name)

        for name in "ab":
            fabric.spawn(work, name, name=name)
        fabric.run()
        orders.add("".join(order))

    assert explore(test).exhaustive
    assert orders == set(map("".join, itertools.permutations("aabb")))


def test_shards_together_cover_what_one_search_does():
    orders = set()
    shards = [explore(lambda fabric: orders.add(three_tasks(fabric)), shard=(n, 2)) for n in range(2)]
    assert len(orders) == 6
    assert sum(shard.schedules for shard in shards) == explore(three_tasks).schedules + 1


def test_a_failure_among_busy_tasks_shrinks_to_the_deviations_that_matter():
    def test(fabric):
        for _ in range(30):
            fabric.spawn(fabric.sleep, 1e-3)
        not_backwards(fabric)

    failure = failure_of(test, 100)
    assert "by PCT" in str(failure)
    assert failure.deviations == 2
    assert isinstance(failure.__cause__, AssertionError)


def test_delays_never_reorder_a_connection_or_look_like_a_loss():
    def test(fabric):
        a, b = Endpoint(fabric, "a"), Endpoint(fabric, "b")
        fabric.connect(a.qp, b.qp, timeout=4, retry_cnt=0)
        for number in range(3):
            b.qp.post_recv(b.mr, wr_id=number)
            a.qp.post_read(a.mr[:8], b.mr.remote())
            a.qp.post_send(b"x" * number)
        assert [(wc.wr_id, wc.byte_len) for wc in b.cq.wait(3)] == [(0, 0), (1, 1), (2, 2)]
        assert all(wc.ok for wc in a.cq.wait(6))
        assert a.qp.status().retransmissions == 0

    assert explore(test, 200).schedules == 200


def test_max_delay_bounds_how_late_anything_is():
    def test(fabric):
        pair = Pair(fabric)
        pair.client.qp.post_write(b"x", to=pair.server.mr.remote())
        pair.client.cq.wait(timeout=0.005)

    assert failure_of(test).deviations == 1
    explore(test, 100, max_delay=1e-4)


@pytest.mark.parametrize(
    "wait",
    [
        lambda fabric, host, delay: fabric.sleep(delay),
        lambda fabric, host, delay: (fabric.sm.start(after=delay), host.port.wait_active()),
        lambda fabric, host, delay: (host.link.down(), host.link.up(training=delay), host.port.wait_active()),
        lambda fabric, host, delay: (fabric.sa.slow(delay), host.sa.path(host.port.gid, timeout=100)),
        lambda fabric, host, delay: (fabric.faults.flap(host, delay), host.port.wait_active()),
    ],
    ids=["sleep", "sm", "training", "sa", "flap"],
)
def test_a_range_is_tried_from_end_to_end_and_no_further(wait):
    times = []

    def test(fabric):
        wait(fabric, fabric.add_host(), hca.Between(2, 5))
        times.append(round(fabric.now, 1))

    explore(test, 30)
    assert (times[0], min(times), max(times)) == (2, 2, 5)
    assert len(set(times)) > 3


def test_a_range_is_refused_where_it_would_be_ignored(fabric):
    with pytest.raises(TypeError, match=r"fabric\.pick"):
        fabric.event().wait(timeout=hca.Between(1, 2))
    with pytest.raises(ValueError, match="shorter first"):
        hca.Between(2, 1)


@pytest.mark.parametrize("allowed", ["drop kind=write", "fail post_send", "flap client", "kill client"])
def test_a_fault_is_explored_only_when_the_test_allows_it(allowed):
    def test(fabric, maybe):
        pair = Pair(fabric)
        if maybe:
            fabric.faults.add(f"{allowed} maybe")
        pair.client.qp.post_write(b"x", to=pair.server.mr.remote())
        assert pair.client.cq.wait()[0].ok
        assert pair.client.qp.status().retransmissions == 0

    explore(lambda fabric: test(fabric, False), 50)
    failure = failure_of(lambda fabric: test(fabric, True))
    assert failure.deviations == 1
    assert allowed in failure.story


def test_a_task_that_is_held_up_is_cancelled_only_where_it_waits():
    def test(fabric):
        def work(ctx):
            pd = ctx.alloc_pd()
            try:
                fabric.sleep(1e-3)
            finally:
                pd.close()

        with fabric.add_host().open() as ctx:
            task = fabric.spawn(work, ctx)
            fabric.sleep(2e-3)
            task.cancel()
            task.join()
            assert not ctx.resources

    assert explore(test, 200).schedules > 10


def test_a_loop_that_never_ends_is_a_failure():
    def test(fabric):
        order = three_tasks(fabric)
        while order != "abc":
            try:
                fabric.sleep(0.001)
            except Exception:
                continue

    failure = failure_of(test, max_steps=500)
    assert isinstance(failure.__cause__, Hang)
    assert failure.deviations == 1


def test_waiting_out_a_long_range_is_not_a_hang():
    def test(fabric):
        host = fabric.add_host()
        fabric.sm.start(after=hca.Between(0, 60))
        while host.port.state is not hca.PortState.ACTIVE:
            fabric.sleep(0.1)

    explore(test, 10, max_steps=100)


def test_a_failure_of_the_plain_schedule_is_called_that():
    failure = failure_of(lambda fabric: fabric.event("the end").wait())
    assert failure.deviations == 0
    assert failure.story.startswith("It fails on the plain schedule.\nThen Deadlock")


def test_a_search_warns_of_each_finding_once():
    def test(fabric):
        end = Pair(fabric).server
        with end.pd.reg_mr(8) as mr:
            end.qp.post_recv(mr)
        three_tasks(fabric)

    with pytest.warns(hca.FindingWarning) as warned:
        assert explore(test).schedules > 1
    assert len(warned) == 1


def test_a_long_search_shows_progress(monkeypatch, capsys):
    monkeypatch.setattr(search, "_PROGRESS_SECONDS", 0)
    explore(three_tasks, 4)
    assert "three_tasks: 3 of 4 schedules" in capsys.readouterr().err


def test_a_token_survives_being_pasted_and_damage_is_noticed():
    token = failure_of(not_backwards).token
    with pytest.raises(ScheduleFailed):
        replay(not_backwards, f' "{token[:20].upper()}\r\n  {token[20:]}"\n')
    swapped = token[:12] + ("a" if token[12] != "a" else "b") + token[13:]
    for damaged in (token[:-3], swapped, "hca1-", "hca1-!", "", "seed 5"):
        with pytest.raises(TokenError):
            replay(not_backwards, damaged)


def test_a_replay_that_takes_another_way_to_its_deviations_diverges():
    def later(fabric):
        fabric.sleep(1)
        not_backwards(fabric)

    with pytest.raises(Diverged, match="what led up to its deviations"):
        replay(later, failure_of(not_backwards).token)


REPLAY = """
import os, sys, corpus
from hca_emu.testing import ScheduleFailed, replay
ballast = [bytearray(size) for size in range(int(os.environ["PYTHONHASHSEED"]))]  # moves the buffers
for name, token in zip(sys.argv[2::2], sys.argv[3::2]):
    test, keywords = corpus.load(name, fixed=False)
    try:
        replay(test, token, fabric=keywords["fabric"] | {"trace": f"{sys.argv[1]}/{name}.jsonl"})
    except ScheduleFailed:
        continue
    sys.exit(f"{name} passed")
"""


def test_a_token_gives_the_same_trace_in_a_process_with_another_hash_seed(tmp_path):
    names = [name for name in corpus.NAMES if name not in ("join_races_ifdown", "stolen_lock")]  # slow to find
    arguments = [word for name in names for word in (name, corpus.find(name, seed=0).token)]
    traces = []
    for hash_seed in ("1", "3000"):
        (folder := tmp_path / hash_seed).mkdir()
        environment = os.environ | {"PYTHONHASHSEED": hash_seed, "PYTHONPATH": str(Path(corpus.__file__).parents[1])}
        subprocess.run([sys.executable, "-c", REPLAY, folder, *arguments], env=environment, check=True)
        traces.append({path.name: path.read_bytes() for path in folder.iterdir()})
    assert traces[0] == traces[1]
    assert len(traces[0]) == len(names)
    assert b'"offset":' in traces[0]["c_slot_reuse.jsonl"]
    assert all(trace.count(b"\n") > 5 for trace in traces[0].values())
