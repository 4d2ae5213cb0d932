"""A QP with its message buffers: what the ULPs here send and receive through."""

import contextlib
import functools
import mmap
from collections import deque
from collections.abc import Sequence
from typing import Any

from .. import (
    SGE,
    ClosedError,
    CompletionQueue,
    Destination,
    QPState,
    QueuePair,
    Refusal,
    SendWR,
    SharedReceiveQueue,
    WorkCompletion,
    cm,
)
from ..verbs.requests import ReceiveList
from .module import Module

# A request's id is its slot, doubled, plus its direction.
_RECEIVE, _SEND = 0, 1
RDMA_ID = 0xFFFF  # for the unsignalled requests that go ahead of a message


@functools.lru_cache(maxsize=32)
def _whole_ring(address: int, slots: int, size: int, lkey: int) -> ReceiveList:
    """A test that is run again on a fresh fabric posts the very same receives."""
    return ReceiveList({2 * slot + _RECEIVE: SGE(address + slot * size, size, lkey) for slot in range(slots)})


class BufferRing:
    """Equal buffers, mapped for DMA. They take real memory only once they are written."""

    def __init__(self, module: Module, slots: int, size: int) -> None:
        self.slots, self.size = slots, size
        self.free = list(reversed(range(slots)))
        self._memory = mmap.mmap(-1, slots * size, mmap.MAP_PRIVATE)
        self._mapping = module.device.dma_map(memoryview(self._memory))
        self._lkey = module.lkey
        self.close = self._mapping.close

    def write(self, slot: int, data: bytes) -> SGE:
        start = slot * self.size
        self._memory[start : start + len(data)] = data
        return SGE(self._mapping.address + start, len(data), self._lkey)

    def take(self, slot: int, length: int) -> bytes:
        self.free.append(slot)
        return self._memory[slot * self.size : slot * self.size + length]

    def post(self, queue: QueuePair | SharedReceiveQueue, count: int | None = None) -> None:
        """Post `count` free buffers as receives, or all."""
        free, address, size = self.free, self._mapping.address, self.size
        count = len(free) if count is None else count
        if count == self.slots:
            queue.post_recvs(_whole_ring(address, count, size, self._lkey))
            free.clear()
            return
        for _ in range(count):
            queue.post_recv(SGE(address + free[-1] * size, size, self._lkey), wr_id=2 * free[-1] + _RECEIVE)
            free.pop()


class Channel:
    """A subclass puts its CQ, QP and CM id in `held`, and calls start(). All of it runs in the module's work queue."""

    qp: QueuePair

    def __init__(self, module: Module) -> None:
        self.module = module
        self.held = contextlib.ExitStack()
        self.closed = self.broken = False
        self.backlog: deque[tuple[bytes, Destination | None, Sequence[SendWR], bool]] = deque()
        self.drained = module.fabric.event(f"room in a send queue of {module}")

    def add_cq(self, entries: int) -> CompletionQueue:
        return self.held.enter_context(self.module.context.create_cq(entries))

    def add_ring(self, slots: int, size: int) -> BufferRing:
        ring = BufferRing(self.module, slots, size)
        self.held.callback(ring.close)
        return ring

    def start(self, qp: QueuePair, sends: BufferRing, receives: BufferRing) -> None:
        """The QP is in INIT or beyond, and has one CQ."""
        self.qp, self.sends, self.receives = qp, sends, receives
        self._wake = self.module.work.deferred(self.reap)
        qp.send_cq.watch(self._wake)
        self.replenish()

    def send(
        self, data: bytes, to: Destination | None = None, rdma: Sequence[SendWR] = (), fence: bool = False
    ) -> None:
        """Never blocks: while the send queue is full, messages wait in `backlog`. `rdma` is posted just ahead."""
        self.backlog.append((data, to, rdma, fence))
        self._pump()

    def _pump(self) -> None:
        backlog, free = self.backlog, self.sends.free
        try:
            while backlog and free and not (self.broken or self.closed):
                data, to, rdma, fence = backlog.popleft()
                if rdma:
                    self.qp.post(rdma)
                if to is None or not to.ah.closed:
                    message = self.sends.write(free[-1], data)
                    self.qp.post_send(message, wr_id=2 * free[-1] + _SEND, to=to, fence=fence)
                    free.pop()
        except (Refusal, ClosedError) as error:
            self._break(error)
        (self.drained.clear if backlog and not self.closed else self.drained.set)()

    def reap(self) -> None:
        cq = self.qp.send_cq
        if self.closed or cq.closed:
            return
        cq.watch(self._wake)
        try:
            self.poll()
            if not (self.broken or self.closed):
                self.replenish()
        except Refusal as refusal:
            self._break(refusal)
        self._pump()

    def poll(self) -> None:
        cq = self.qp.send_cq
        for wc in cq.poll() if cq.pending else ():
            self._complete(wc)

    def _complete(self, wc: WorkCompletion) -> None:
        slot, direction = divmod(wc.wr_id, 2)
        if not wc.ok:
            self._break(wc)
        if direction == _RECEIVE:
            data = self.receives.take(slot, wc.byte_len if wc.ok else 0)
            if wc.ok and not self.closed:
                self.received(data, wc)
        elif wc.wr_id != RDMA_ID:
            self.sends.free.append(slot)

    def _break(self, cause: WorkCompletion | Exception) -> None:
        if not self.broken:
            self.broken = True
            self.module.work.queue(lambda: None if self.closed else self.failed(cause))

    def move_qp(self, connection: cm.Connection) -> None:
        """Take the QP to RTS with the attributes that the CM has negotiated."""
        for state in (QPState.INIT, QPState.RTR, QPState.RTS):
            self.qp.modify(**connection.qp_attributes(state))

    def close_on_disconnect(self, event: cm.Notification) -> None:
        """The CM handler of a passive end that has accepted."""
        if not self.closed and event.type not in (cm.IBCMEventType.ESTABLISHED, cm.IBCMEventType.MRA_RECEIVED):
            self.close()

    def replenish(self) -> None:
        self.receives.post(self.qp.srq or self.qp)

    def received(self, data: bytes, wc: WorkCompletion) -> None:
        raise NotImplementedError

    def failed(self, cause: WorkCompletion | Exception) -> None:
        """Called once, for the first error completion or refused post."""
        self.close()

    def close(self) -> None:
        self.closed = True
        self.backlog.clear()
        self.drained.set()
        self.held.close()


def describe(cause: WorkCompletion | Exception) -> str:
    """Why a channel failed, in one line."""
    if isinstance(cause, Refusal):
        return f"cannot {cause.what}: {cause.why}"
    text = cause.explain() if isinstance(cause, WorkCompletion) else str(cause)
    return " ".join(text.partition("\n  Fix:")[0].split()).rstrip(".")


def queue_sizes(sends: int, receives: int, send_sge: int = 1) -> dict[str, Any]:
    """Keywords of create_qp. Kernel code asks for no more than it uses, since the driver allocates all of it."""
    return {
        "max_send_wr": sends,
        "max_recv_wr": receives,
        "max_send_sge": send_sge,
        "max_recv_sge": 1,
        "max_inline_data": 0,
    }
