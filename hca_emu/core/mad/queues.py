"""A port's special QPs, with their buffers. Everything here goes through the public verbs."""

import contextlib
import functools
import mmap
from collections import deque
from collections.abc import Callable, Iterator, Sequence

from ..._engine.enums import QPState, QPType
from ...device import Device, Port
from ...errors import Refusal
from ...verbs import GRH_SIZE, SGE, AddressHandle, AddressVector, Context, Destination, QueuePair, WorkCompletion
from ...verbs.requests import ReceiveList
from ..host import host_of
from .datagram import GSI_QKEY, MAD_SIZE, MadAddress

SEND_SLOTS = 128
RECEIVE_SLOTS = 512
_SLOT_BYTES = GRH_SIZE + MAD_SIZE
_CACHED_HANDLES = 256


@functools.lru_cache(maxsize=16)
def _all_receives(address: int, lkey: int, qp_num: int, count: int) -> ReceiveList:
    """They are the same on every fresh fabric, and the explorer makes thousands of those."""
    slots = range(count)
    return ReceiveList({2 * slot + qp_num: SGE(address + slot * _SLOT_BYTES, _SLOT_BYTES, lkey) for slot in slots})


class _MadRing:
    """The slots of one QP, receives first. A request's id is its slot, doubled, plus the QP's number."""

    def __init__(self, qp: QueuePair, lkey: int, sends: int) -> None:
        self.qp = qp
        self.memory = mmap.mmap(-1, (RECEIVE_SLOTS + SEND_SLOTS) * _SLOT_BYTES, mmap.MAP_PRIVATE)
        self.mapping = qp.device.dma_map(memoryview(self.memory))
        self.free = list(range(RECEIVE_SLOTS, RECEIVE_SLOTS + sends))
        self.backlog: deque[tuple[bytes, MadAddress]] = deque()
        self._lkey = lkey

    def piece(self, slot: int, length: int) -> SGE:
        return SGE(self.mapping.address + slot * _SLOT_BYTES, length, self._lkey)

    def post_receive(self, slot: int) -> None:
        self.qp.post_recv(self.piece(slot, _SLOT_BYTES), wr_id=2 * slot + self.qp.qp_num)


class SpecialQueues:
    """A failure to open undoes every step in reverse.

    Opened on demand, they count as having been there `from_boot`. Otherwise the opening can fail like any other.
    """

    def __init__(
        self, device: Device, port: Port, on_datagram: Callable[[bytes, MadAddress], None], *, from_boot: bool
    ) -> None:
        self._port, self._on_datagram = port, on_datagram
        # A profile with tiny queues still needs a QP1, so the rings shrink to fit.
        most = min(device.profile.max_qp_wr, max(device.profile.max_cqe // 4, 1))
        self._sends, self._receives = min(SEND_SLOTS, most), min(RECEIVE_SLOTS, most)
        self._rings: dict[int, _MadRing] = {}
        self._handles: dict[AddressVector, AddressHandle] = {}
        with contextlib.ExitStack() as undo:
            self._context = context = Context(device, device.host.kernel, host_of(device).fabric.registry)
            undo.enter_context(context)
            context.from_boot, context.on_event = from_boot, lambda event: context.events.clear()
            self._cq = undo.enter_context(context.create_cq(2 * (self._sends + self._receives)))
            self._pd = undo.enter_context(context.alloc_pd())
            self._lkey = self._pd.get_dma_mr().lkey
            self._undo = undo.pop_all()
        self._cq.watch(self._reap)

    @property
    def qps(self) -> list[QueuePair]:
        return [ring.qp for ring in self._rings.values()]

    def open(self, kinds: Sequence[QPType]) -> None:
        """Bring up those of QP0 and QP1 that are not up yet."""
        if not (kinds := [kind for kind in kinds if kind not in self._rings]):
            return
        with contextlib.ExitStack() as undo:
            qps = [undo.enter_context(self._create(kind)) for kind in kinds]
            for qp in qps:
                with self._logged(f"Couldn't start QP{qp.qp_num}"):
                    qp.modify(state=QPState.INIT, pkey_index=0, qkey=GSI_QKEY if qp.type is QPType.GSI else 0)
                    qp.modify(state=QPState.RTR)
                    qp.modify(state=QPState.RTS, sq_psn=0)
            rings = {}
            for qp in qps:
                rings[qp.qp_num] = ring = _MadRing(qp, self._lkey, self._sends)
                undo.enter_context(ring.mapping)
                qp.post_recvs(_all_receives(ring.mapping.address, self._lkey, qp.qp_num, self._receives))
            self._undo.enter_context(undo.pop_all())
        self._rings |= rings
        self._context.from_boot = True  # so that a fault for a program's post_send does not hit a MAD

    @contextlib.contextmanager
    def _logged(self, complaint: str) -> Iterator[None]:
        try:
            yield
        except Refusal:
            self._context.device.log.write(f"ib_mad: {complaint}")
            raise

    def _create(self, kind: QPType) -> QueuePair:
        with self._logged(f"Couldn't create ib_mad QP{kind.value}"):
            return self._pd.create_qp(
                kind,
                send_cq=self._cq,
                max_send_wr=self._sends,
                max_recv_wr=self._receives,
                max_send_sge=1,
                max_recv_sge=1,
                port_num=self._port.number,
            )

    def close(self) -> None:
        self._rings.clear()
        self._undo.close()

    def handle_for(self, av: AddressVector) -> AddressHandle:
        if av not in self._handles:
            if len(self._handles) >= _CACHED_HANDLES:
                self._handles.pop(next(iter(self._handles))).close_with_users()
            self._handles[av] = self._pd.create_ah(av._replace(port_num=self._port.number))
        return self._handles[av]

    def post(self, kind: QPType, datagram: bytes, to: MadAddress) -> None:
        ring = self._rings[kind]
        ring.backlog.append((datagram, to))
        self._pump(ring)

    def _pump(self, ring: _MadRing) -> None:
        own = ring.qp.qp_num
        while ring.backlog and ring.free:
            datagram, to = ring.backlog.popleft()
            slot = ring.free[-1]
            ring.memory[slot * _SLOT_BYTES : slot * _SLOT_BYTES + MAD_SIZE] = datagram.ljust(MAD_SIZE, b"\0")
            # A datagram that cannot be posted is lost like any other, and its sender's timer deals with that.
            with contextlib.suppress(Refusal):
                qp_num = own if to.qp_num is None else to.qp_num
                destination = Destination(self.handle_for(to.av), qp_num, to.qkey if qp_num else 0, to.pkey_index)
                ring.qp.post_send(ring.piece(slot, MAD_SIZE), wr_id=2 * slot + own, to=destination)
                ring.free.pop()
            if self._port.netdev and to.av in self._handles:  # the next must find its neighbour anew
                self._handles.pop(to.av).close_with_users()

    def _reap(self) -> None:
        if not self._rings:  # it is closing
            return
        self._cq.watch(self._reap)
        for wc in self._cq.poll():
            slot, qp_num = divmod(wc.wr_id, 2)
            ring = self._rings[qp_num]
            if slot >= RECEIVE_SLOTS:
                ring.free.append(slot)
                if not wc.ok and ring.qp.state is QPState.SQE:
                    ring.qp.modify(state=QPState.RTS)
                self._pump(ring)
            elif wc.ok:
                self._take(ring, slot, wc)

    def _take(self, ring: _MadRing, slot: int, wc: WorkCompletion) -> None:
        received = ring.memory[slot * _SLOT_BYTES : slot * _SLOT_BYTES + wc.byte_len]
        with contextlib.suppress(Refusal):
            ring.post_receive(slot)
        if len(received) == _SLOT_BYTES:
            try:
                av = AddressVector.back_to(wc, received, self._port)
            except Refusal:  # the address that it came to has gone since
                return
            self._on_datagram(received[GRH_SIZE:], MadAddress(av, wc.src_qp, pkey_index=wc.pkey_index))
