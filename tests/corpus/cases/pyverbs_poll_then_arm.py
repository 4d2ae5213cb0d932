"""On pyverbs: a completion comes between the last poll and the arming of the CQ, and so raises no event."""

from pyverbs_endpoint import Endpoint, lines

MESSAGES = 2


def consume(line, fixed):
    end = Endpoint()
    end.meet(line)
    for _ in range(MESSAGES):
        end.post_recv()
    line.tell("ready")
    for _ in range(MESSAGES):
        while not end.poll():
            end.cq.req_notify()
            if fixed and end.poll():
                break
            end.channel.get_cq_event(end.cq)
    line.hear()


def produce(line, sleep):
    end = Endpoint()
    end.meet(line)
    line.hear()
    for _ in range(MESSAGES):
        sleep(100e-6)
        end.post_send(b"work")
        end.wait()
    line.tell("done")


def run(fabric, fixed):
    ours, theirs = lines(fabric)
    fabric.add_host("server").spawn(consume, ours, fixed)
    fabric.add_host("client").spawn(produce, theirs, fabric.sleep)
    fabric.run()
