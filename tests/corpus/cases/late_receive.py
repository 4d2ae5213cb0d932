"""A client posts the receive for a reply after sending the request, on a connection with no RNR retries."""

import hca_emu as hca
from hca_emu.testing import Endpoint

CALLS = 3


def serve(end):
    for _ in range(CALLS):
        assert end.cq.wait()[0].ok
        end.qp.post_recv(end.mr)
        end.qp.post_send(b"reply", signaled=False)


def call(end, fixed):
    if fixed:
        end.qp.post_recv(end.mr)
    end.qp.post_send(b"request", signaled=False)
    if not fixed:
        end.qp.post_recv(end.mr)
    assert end.cq.wait(timeout=1)[0].ok


def run(fabric, fixed):
    client, server = Endpoint(fabric, "client"), Endpoint(fabric, "server")
    fabric.connect(client.qp, server.qp, rnr_retry=0)
    server.qp.post_recv(server.mr)
    fabric.spawn(serve, server)
    for _ in range(CALLS):
        call(client, fixed)
    assert server.qp.state is hca.QPState.RTS
