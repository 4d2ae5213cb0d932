"""A transfer on asyncio, pyverbs and rdma_cm, and a test of it against a port that comes up late and then flaps.

pytest examples/async_transfer.py
"""

import asyncio
import contextlib
import os
import random

from pyverbs.cm_enums import RAI_PASSIVE, RDMA_CM_EVENT_CONNECT_REQUEST, RDMA_PS_TCP
from pyverbs.cmid import CMID, AddrInfo, CMEvent, CMEventChannel, ConnParam
from pyverbs.cq import CQ
from pyverbs.enums import IBV_QPT_RC
from pyverbs.pyverbs_error import PyverbsRDMAError
from pyverbs.qp import QPCap, QPInitAttr

PORT, CHUNK, CHUNKS = "7471", 1 << 16, 8
MESSAGE = 1 + CHUNK


class Events:
    """An rdma_cm event channel that the event loop watches. pyverbs would block with the GIL held."""

    def __init__(self):
        CMEventChannel().close()  # the first opens other descriptors too
        os.close(fd := os.dup(0))  # pyverbs does not tell a channel's descriptor, but it gets the lowest free one
        self.channel, self._fd = CMEventChannel(), fd

    async def next(self):
        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(self._fd, readable.set)
        await readable.wait()
        loop.remove_reader(self._fd)
        return CMEvent(self.channel)

    async def expect(self, name):
        event = await self.next()
        found = event.event_str()
        event.ack_cm_event()
        if found != f"RDMA_CM_EVENT_{name}":
            raise ConnectionError(found)


def give_qp(cm_id, context):
    cq = CQ(context, CHUNKS)
    cm_id.create_qp(QPInitAttr(qp_type=IBV_QPT_RC, scq=cq, rcq=cq, cap=QPCap(max_recv_wr=CHUNKS), sq_sig_all=1))
    return cq


async def completion(cq):
    while not (found := cq.poll()[1]):
        await asyncio.sleep(0.001)
    if found[0].status:
        raise ConnectionError(f"a request ended with status {found[0].status}")


class Incoming:
    """An accepted connection, with room for the whole transfer."""

    def __init__(self, request, listener):
        self.cm_id = CMID(creator=request, listen_id=listener)
        self.cq = give_qp(self.cm_id, listener.context)
        self.regions = [self.cm_id.reg_msgs(MESSAGE) for _ in range(CHUNKS)]
        self.next_region = iter(self.regions)
        for region in self.regions:
            self.cm_id.post_recv(region)
        self.cm_id.accept(ConnParam())

    def new_messages(self):
        return [next(self.next_region).read(MESSAGE, 0) for wc in self.cq.poll(CHUNKS)[1] if not wc.status]


async def receive(address):
    """Returns the data, and how many connections it took."""
    events, connections, chunks = Events(), [], {}
    listener = CMID(creator=events.channel)
    listener.bind_addr(AddrInfo(src=address, src_service=PORT, port_space=RDMA_PS_TCP, flags=RAI_PASSIVE))
    listener.listen()
    while len(chunks) < CHUNKS:
        event = await events.next()
        if event.event_type == RDMA_CM_EVENT_CONNECT_REQUEST:
            connections.append(Incoming(event, listener))
        event.ack_cm_event()
        chunks |= {message[0]: message[1:] for one in connections for message in one.new_messages()}
    return b"".join(chunks[number] for number in range(CHUNKS)), len(connections)


async def reach(events, address):
    """Until the subnet manager has brought our port up, there is no way to anyone."""
    while True:
        cm_id = CMID(creator=events.channel)
        try:
            cm_id.resolve_addr(AddrInfo(dst=address, dst_service=PORT, port_space=RDMA_PS_TCP), timeout_ms=200)
            await events.expect("ADDR_RESOLVED")
            cm_id.resolve_route(timeout_ms=200)
            await events.expect("ROUTE_RESOLVED")
            return cm_id
        except (ConnectionError, PyverbsRDMAError):
            cm_id.close()
            await asyncio.sleep(0.05)


async def send_while_connected(address, messages):
    events = Events()
    cm_id = await reach(events, address)
    cq, region = give_qp(cm_id, cm_id.context), cm_id.reg_msgs(MESSAGE)
    cm_id.connect(ConnParam(retry=1))
    await events.expect("ESTABLISHED")
    try:
        while messages:
            region.write(messages[0], MESSAGE)
            cm_id.post_send(region)
            await completion(cq)
            del messages[0]
    finally:
        cm_id.disconnect()


async def send(address, data):
    """Messages are numbered, since one whose ACK was lost is sent again."""
    messages = [bytes([number]) + data[number * CHUNK :][:CHUNK] for number in range(CHUNKS)]
    while messages:
        with contextlib.suppress(ConnectionError):
            await send_while_connected(address, messages)


def test_a_transfer_survives_a_late_port_and_a_flap(live_fabric):
    data = random.Random(1).randbytes(CHUNK * CHUNKS)
    receiver = live_fabric.spawn(receive, "127.0.10.1", host="node0")
    live_fabric.wait_listener(int(PORT))
    live_fabric.fault(f"flap node1 at_byte={len(data) // 2 + 1000}")

    with live_fabric.hold_sm("node1"):
        sender = live_fabric.spawn(send, "127.0.10.1", data, host="node1")
        live_fabric.wait_call("rdma_resolve_addr", 2, host="node1")  # it has tried, failed, and is trying again

    live_fabric.wait_call("rdma_disconnect", host="node1")  # the link has been down for longer than its retries last
    live_fabric.link("node1", up=True)

    sender.result()
    assert receiver.result() == (data, 2)
