"""A sender goes round a ring of two buffers, trusting that a send is long gone when its buffer comes up again."""

from hca_emu.testing import Pair

MESSAGES, SLOTS = 6, 2


def send_all(fabric, end, fixed):
    for number in range(MESSAGES):
        if fixed and number >= SLOTS:
            end.cq.wait()
        slot = number % SLOTS
        end.buffer[slot] = number
        end.qp.post_send(end.mr[slot : slot + 1])
        fabric.sleep(20e-6)  # the next message takes a while to make


def run(fabric, fixed):
    pair = Pair(fabric)
    for number in range(MESSAGES):
        pair.server.qp.post_recv(pair.server.mr[number : number + 1])
    send_all(fabric, pair.client, fixed)
    pair.server.cq.wait(MESSAGES)
    assert list(pair.server.buffer[:MESSAGES]) == list(range(MESSAGES))
