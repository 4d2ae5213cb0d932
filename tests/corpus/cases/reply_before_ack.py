"""A client takes the first completion for that of its send, though the reply can overtake the ACK."""

import hca_emu as hca
from hca_emu.testing import Pair


def serve(end):
    end.cq.wait()
    end.qp.post_send(b"pong")
    end.cq.wait()


def call(end, fixed):
    end.qp.post_recv(end.mr)
    end.qp.post_send(b"a longer ping")
    completions = end.cq.wait(2)
    reply = next(wc for wc in completions if wc.opcode is hca.WCOpcode.RECV) if fixed else completions[1]
    return end.buffer[: reply.byte_len]


def run(fabric, fixed):
    pair = Pair(fabric)
    pair.server.qp.post_recv(pair.server.mr)
    fabric.spawn(serve, pair.server)
    assert call(pair.client, fixed) == b"pong"
