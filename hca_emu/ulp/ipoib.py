"""IPoIB's load and open. Methods have the kernel's names, because an Oops shows them."""

from .. import GRH_SIZE, Device, QPState, QPType, QueuePair, RecvWR, Refusal
from .kernel import ib_modify_qp, return_code

_SEND_SLOTS = 64
_RECEIVE_SLOTS = 128
_RECEIVE_BYTES = GRH_SIZE + 2048
_FULL_MEMBER = 0x8000


class Interface:
    """With keeps_qp false, a failed open destroys the QP, as Linux did in 2005; later kernels reset it."""

    def __init__(self, device: Device, port_num: int = 1, name: str = "ib0", *, keeps_qp: bool = True) -> None:
        self.name = name
        self.is_up = False
        self._keeps_qp = keeps_qp
        self._port = device.port(port_num)
        self._log = device.log.write
        self._pkey = self._port.pkeys[0] | _FULL_MEMBER
        context = device.host.open(device, process=device.host.kernel)
        pd = context.alloc_pd()
        self._mr = pd.get_dma_mr()
        self._ring = device.dma_map(bytearray(_RECEIVE_SLOTS * _RECEIVE_BYTES))
        cq = context.create_cq(_SEND_SLOTS + _RECEIVE_SLOTS + 1)
        self.qp: QueuePair | None = pd.create_qp(
            QPType.UD, send_cq=cq, max_send_wr=_SEND_SLOTS, max_recv_wr=_RECEIVE_SLOTS
        )

    @property
    def qp_state(self) -> QPState | None:
        return None if self.qp is None else self.qp.state

    def ipoib_open(self) -> None:
        """What `ifconfig up` calls."""
        if not self.is_up:
            self.ipoib_ib_dev_open()
            self.is_up = True

    def ipoib_ib_dev_open(self) -> None:
        try:
            self.ipoib_qp_create()
        except Refusal as refusal:
            self._log(f"{self.name}: ipoib_qp_create returned {return_code(refusal)}")
            raise
        assert self.qp is not None
        starts = range(self._ring.address, self._ring.address + self._ring.length, _RECEIVE_BYTES)
        self.qp.post_recvs(RecvWR(self._mr[start : start + _RECEIVE_BYTES], start) for start in starts)

    def ipoib_qp_create(self) -> None:
        """Despite its name, it only brings the QP from RESET to RTS."""
        pkey_index = [pkey | _FULL_MEMBER for pkey in self._port.pkeys].index(self._pkey)
        moves: dict[str, dict[str, int]] = {
            "init": {"state": QPState.INIT, "qkey": 0, "port_num": self._port.number, "pkey_index": pkey_index},
            "RTR": {"state": QPState.RTR},
            "RTS": {"state": QPState.RTS, "sq_psn": 0},
        }
        for goal, changes in moves.items():
            try:
                ib_modify_qp(self.qp, **changes)
            except Refusal as refusal:
                self._log(f"{self.name}: failed to modify QP to {goal}, ret = {return_code(refusal)}")
                self._clean_up()
                raise

    def _clean_up(self) -> None:
        assert self.qp is not None
        if self._keeps_qp:
            self.qp.modify(state=QPState.RESET)
        else:
            self.qp.close()
            self.qp = None
