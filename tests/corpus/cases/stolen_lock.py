"""Two clients take a remote lock with a READ and a WRITE, where it needs a compare-and-swap."""

import hca_emu as hca
from hca_emu.testing import Endpoint

LOCK, COUNTER = 0, 8


def fetch(end, source):
    end.qp.post_read(end.mr[:8], source)
    end.cq.wait()
    return end.buffer[0]


def store(end, target, value):
    end.qp.post_write(bytes([value]), to=target)
    end.cq.wait()


def try_lock(end, lock, fixed):
    if fixed:
        end.qp.post_compare_swap(end.mr[:8], lock, 0, 1)
        end.cq.wait()
        return not any(end.buffer[:8])
    if fetch(end, lock):
        return False
    store(end, lock, 1)
    return True


def increment(fabric, end, shared, start, fixed):
    fabric.sleep(start)
    while not try_lock(end, shared.remote(LOCK), fixed):
        fabric.sleep(1e-3)
    store(end, shared.remote(COUNTER), fetch(end, shared.remote(COUNTER)) + 1)
    store(end, shared.remote(LOCK), 0)


def run(fabric, fixed):
    server = Endpoint(fabric, "server")
    with server.pd.create_qp(hca.QPType.RC, send_cq=server.cq, max_send_wr=1, max_recv_wr=1) as second:
        for index, qp in enumerate((server.qp, second)):
            client = Endpoint(fabric, f"client{index}")
            fabric.connect(client.qp, qp)
            fabric.spawn(increment, fabric, client, server.mr, index * 1e-3, fixed)
        fabric.run()
    assert server.buffer[COUNTER] == 2
