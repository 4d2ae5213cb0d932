"""ib_mad's opening of a port: the two special QPs that all management datagrams pass through."""

import contextlib

from .. import GRH_SIZE, Device, QPState, QPType, QueuePair, RecvWR, Refusal

_SEND_SLOTS = 128
_RECEIVE_SLOTS = 512
_RECEIVE_BYTES = GRH_SIZE + 256
_QKEYS = {QPType.SMI: 0, QPType.GSI: 0x80010000}


class MadPort:
    """A failure undoes every step in reverse, and nothing tries again later."""

    def __init__(self, device: Device, port_num: int) -> None:
        self._log = device.log.write
        self._port_num = port_num
        with contextlib.ExitStack() as undo:
            context = undo.enter_context(device.host.open(device, process=device.host.kernel))
            self._cq = context.create_cq(2 * (_SEND_SLOTS + _RECEIVE_SLOTS))
            self._pd = context.alloc_pd()
            mr = self._pd.get_dma_mr()
            self.qps = [self._create_qp(kind) for kind in _QKEYS]
            for qp in self.qps:
                self._start(qp)
            for qp in self.qps:
                ring = undo.enter_context(device.dma_map(bytearray(_RECEIVE_SLOTS * _RECEIVE_BYTES)))
                starts = range(ring.address, ring.address + ring.length, _RECEIVE_BYTES)
                qp.post_recvs(RecvWR(mr[start : start + _RECEIVE_BYTES], start) for start in starts)
            self.close = undo.pop_all().close

    def _create_qp(self, kind: QPType) -> QueuePair:
        try:
            return self._pd.create_qp(
                kind, send_cq=self._cq, max_send_wr=_SEND_SLOTS, max_recv_wr=_RECEIVE_SLOTS, port_num=self._port_num
            )
        except Refusal:
            self._log(f"ib_mad: Couldn't create ib_mad QP{kind.value}")
            raise

    def _start(self, qp: QueuePair) -> None:
        try:
            qp.modify(state=QPState.INIT, pkey_index=0, qkey=_QKEYS[qp.type])
            qp.modify(state=QPState.RTR)
            qp.modify(state=QPState.RTS, sq_psn=0)
        except Refusal:
            self._log(f"ib_mad: Couldn't start QP{qp.qp_num}")
            raise


def open_ports(device: Device) -> list[MadPort]:
    """Open each port in turn. A failure closes the earlier ones, skips the rest, and is raised."""
    ports = []
    with contextlib.ExitStack() as undo:
        for port_num in device.ports:
            try:
                ports.append(MadPort(device, port_num))
            except Refusal:
                device.log.write(f"ib_mad: Couldn't open {device.name} port {port_num}")
                raise
            undo.callback(ports[-1].close)
        undo.pop_all()
    return ports
