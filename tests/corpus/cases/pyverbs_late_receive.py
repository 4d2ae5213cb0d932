"""On pyverbs: the server says that it is ready before it posts its receive, and the client does not retry."""

from pyverbs_endpoint import Endpoint, lines


def serve(line, fixed):
    end = Endpoint()
    end.meet(line)
    if fixed:
        end.post_recv()
    line.tell("ready")
    if not fixed:
        end.post_recv()
    assert end.received(end.wait()) == b"request"
    line.hear()


def request(line):
    end = Endpoint()
    end.meet(line, rnr_retry=0)
    line.hear()
    end.post_send(b"request")
    end.wait()
    line.tell("done")


def run(fabric, fixed):
    ours, theirs = lines(fabric)
    fabric.add_host("server").spawn(serve, ours, fixed)
    fabric.add_host("client").spawn(request, theirs)
    fabric.run()
