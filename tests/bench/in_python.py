"""Figures from the Python API and their references, by CPU time. A ping and its pong are two messages."""

import runpy
import sys
import tempfile
import time
import timeit
from functools import partial
from pathlib import Path

import simpy
from programs import cpu_seconds_to_run

import hca_emu as hca
from hca_emu.testing import explore

MESSAGES = 100_000
MIB = 1 << 20


def connected(fabric, size=8, kind=hca.QPType.RC, has_channels=False, **sizes):
    ends = []
    for _ in range(2):
        ctx = fabric.add_host().open()
        pd, cq = ctx.alloc_pd(), ctx.create_cq(16, channel=ctx.create_comp_channel() if has_channels else None)
        mr = pd.reg_mr(bytearray(b"x") * size, hca.Access.LOCAL_WRITE | hca.Access.REMOTE_WRITE)
        ends.append((pd.create_qp(kind, send_cq=cq, **sizes), cq, mr))
    fabric.connect(ends[0][0], ends[1][0])
    return ends


def thousands_a_second(run):
    return MESSAGES / timeit.timeit(run, timer=time.process_time, number=1) / 1e3


def exchange(sender, receiver):
    receiver[0].post_recv(receiver[2])
    sender[0].post_send(sender[2])
    assert receiver[1].wait()[0].ok
    assert sender[1].wait()[0].ok


def one_loop():
    def run():
        for _ in range(MESSAGES // 2):
            qp_b.post_recv(mr_b)
            qp_a.post_send(mr_a)
            cq_b.wait()
            cq_a.wait()
            qp_a.post_recv(mr_a)
            qp_b.post_send(mr_b)
            cq_a.wait()
            cq_b.wait()

    with hca.Fabric() as fabric:
        (qp_a, cq_a, mr_a), (qp_b, cq_b, mr_b) = connected(fabric)
        return thousands_a_second(run)


def two_tasks():
    def client(qp, cq, mr):
        for _ in range(MESSAGES // 2):
            qp.post_recv(mr)
            qp.post_send(mr)
            cq.wait(2)

    def server(qp, cq, mr):
        for number in range(MESSAGES // 2):
            cq.wait(2 if number else 1)
            qp.post_recv(mr)
            qp.post_send(mr)

    with hca.Fabric() as fabric:
        a, b = connected(fabric)
        b[0].post_recv(b[2])
        fabric.spawn(client, *a)
        fabric.spawn(server, *b)
        return thousands_a_second(fabric.run)


def simpy_ping_pong():
    def player(inbox, outbox):
        for _ in range(MESSAGES // 2):
            ball = yield inbox.get()
            yield environment.timeout(1)
            yield outbox.put(ball)

    environment = simpy.Environment()
    one, other = simpy.Store(environment), simpy.Store(environment)
    environment.process(player(one, other))
    environment.process(player(other, one))
    one.put(0)
    return thousands_a_second(environment.run)


def write():
    def once():
        qp.post_write(mr, target)
        cq.wait()

    with hca.Fabric() as fabric:
        (qp, cq, mr), (_, _, peer_mr) = connected(fabric, MIB)
        target = peer_mr.remote()
        return 3000 / timeit.timeit(once, timer=time.process_time, number=3000)


def memcpy():
    def once():
        target[:] = source

    source, target = (memoryview(bytearray(b"x") * MIB) for _ in range(2))
    return 3000 / timeit.timeit(once, timer=time.process_time, number=3000)


def new_fabric():
    def once():
        with hca.Fabric() as fabric:
            exchange(*connected(fabric))

    return timeit.timeit(once, setup="gc.enable()", timer=time.process_time, number=300) / 300 * 1e6


def explored_schedule():
    """The race with the fix, so that every schedule runs to its end."""
    case = runpy.run_path(str(Path(__file__).parents[1] / "corpus/cases/ehca_late_sm.py"))
    start = time.process_time()
    coverage = explore(partial(case["run"], fixed=True), 300, fabric=case["FABRIC"])
    return (time.process_time() - start) / coverage.schedules * 1e6


def empty_test():
    """The CPU time that one more test adds to a run of pytest."""

    def seconds_for(count):
        with tempfile.TemporaryDirectory() as directory:
            tests = "".join(f"def test_{number}(): pass\n" for number in range(count))
            Path(directory, "test_empty.py").write_text(tests)
            return cpu_seconds_to_run(sys.executable, "-m", "pytest", "-q", cwd=directory)

    return (seconds_for(2001) - seconds_for(1)) / 2000 * 1e6
