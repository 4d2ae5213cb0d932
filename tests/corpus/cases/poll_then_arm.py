"""A completion comes between the last poll and the arming of the CQ, and so raises no event."""

from hca_emu.testing import Pair

MESSAGES = 3


def consume(end, fixed):
    received = 0
    while received < MESSAGES:
        if completions := end.cq.poll():
            received += len(completions)
            continue
        end.cq.req_notify()
        if fixed and (completions := end.cq.poll()):
            received += len(completions)
            continue
        end.channel.get_event().ack_events()


def produce(fabric, end):
    for _ in range(MESSAGES):
        fabric.sleep(100e-6)
        end.qp.post_send(b"work")
        end.cq.wait()


def run(fabric, fixed):
    pair = Pair(fabric)
    for _ in range(MESSAGES):
        pair.server.qp.post_recv(pair.server.mr)
    fabric.spawn(consume, pair.server, fixed)
    fabric.spawn(produce, fabric, pair.client)
    fabric.run()
