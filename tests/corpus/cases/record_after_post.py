"""A request is entered in the table after it is posted, and the task that reaps completions may get there first."""

from hca_emu.testing import Pair

REQUESTS = 20


def reap(end, pending):
    for _ in range(REQUESTS):
        pending.pop(end.cq.wait()[0].wr_id).set()


def write(fabric, pair, pending, number, fixed):
    done = fabric.event(f"write {number}")
    if fixed:
        pending[number] = done
    pair.client.qp.post_write(b"data", to=pair.server.mr.remote(), wr_id=number)
    if not fixed:
        pending[number] = done
    done.wait()


def run(fabric, fixed):
    pair, pending = Pair(fabric), {}
    fabric.spawn(reap, pair.client, pending)
    for number in range(REQUESTS):
        write(fabric, pair, pending, number, fixed)
