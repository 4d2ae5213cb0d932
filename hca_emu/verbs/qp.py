"""Queue pairs: creation, posting and multicast."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from .._engine import Cause
from .._engine.enums import Access, Opcode, QPType
from .._engine.raw import ffi, lib
from ..device import Lease, take_queue_memory
from ..device.gids import is_group
from ..device.node import require_room
from ..errors import BusyError, PostError, Refusal, UnsupportedError, check_range, refusal_from, require_infiniband
from ..host import program_number
from .address import SGE, Destination, RemoteAddress, check_gid
from .calls import verb
from .cq import CompletionQueue
from .keyed import FastRegion, Keyed, MemoryWindow, check_access
from .mr import MemoryRegion
from .qp_creation import QPRequest, grant
from .qp_state import BaseQP, create_in_engine
from .requests import (
    FENCE,
    SIGNALED,
    SOLICITED,
    Binding,
    Memory,
    Payload,
    RecvWR,
    SendWR,
    bad_number,
    post_receives,
    post_sends,
)
from .resource import Resource
from .srq import SharedReceiveQueue

if TYPE_CHECKING:
    from .pd import ProtectionDomain

_TYPES = {kind.value: kind for kind in QPType if kind is not QPType.XRC_RECV}
# Looking up an enum's member costs as much as posting.
_SEND, _WRITE, _READ = int(Opcode.SEND), int(Opcode.RDMA_WRITE), int(Opcode.RDMA_READ)
_WITH_IMM = 1  # added to SEND or RDMA_WRITE
_post_send_one, _post_recv_one = lib.hca_post_send_one, lib.hca_post_recv_one


class QueuePair(BaseQP):
    """A send queue and a receive queue, made by `ProtectionDomain.create_qp`.

    **States.** Receives may be posted from INIT onwards, and sends in RTS. A send that is posted in SQD waits for RTS.
    In ERR every request is accepted and completes with WR_FLUSH_ERR, as a send does in SQE. The profile's
    `early_send_errno` and `early_recv_errno` say what a post before its time gets.

    **Buffers.** Data is a region, an SGE, a list of those, or None for no bytes. The device owns that memory until the
    request's completion is polled, or for an unsignalled send, a later send's. A send or a WRITE may instead carry
    `bytes`, a `bytearray` or a `memoryview` of up to `cap.max_inline_data` bytes, which is copied at once.

    **Keywords.** `wr_id` comes back in the completion. Unlike in libibverbs, sends are signalled by default. With
    `signaled=False` only a failure completes, and the slot is freed when a later completion is polled. `fence` holds a
    request back until earlier READs and atomics have finished. `solicited` wakes a receiver that armed its CQ with
    `solicited_only`. `srq_num` names the peer's SRQ, on XRC.

    **Errors.** A post that is refused raises `PostError`: ENOMEM for a full queue, and usually EINVAL otherwise. A bad
    key or address is not refused, nor is an opcode that the QP's type lacks. Such a request completes with an error,
    and `WorkCompletion.explain` says why.

    Attributes:
        qp_num: Its number.
        type: Its `QPType`.
        cap: The `QPCaps` that it was granted.
    """

    def __init__(self, pd: "ProtectionDomain", request: QPRequest) -> None:
        super().__init__(pd.context)
        what, device = "create a QP", self.device
        self.pd = pd
        self._check(what, request)
        self.cap, rings = grant(what, device.profile, request, receives=bool(self.recv_cq and not self.srq))
        self.sq_sig_all = bool(request.sq_sig_all)
        self._special = (device.port(request.port_num).number, int(self.type)) if self.type <= QPType.GSI else None
        self._groups: dict[bytes, int] = {}
        self._actor = self.engine.actor
        self.posts_to_note = self.registry.callers.posts_noted
        with self._begin(what) as lease:
            take_queue_memory(device, lease, "qp", () if self.context.from_boot else rings)
            if device.host.page_allocator is not None:
                self._check(what, request)  # other tasks may have run during reclaim
            if self._special is None:
                self.qp_num = lease.take(device.pools.qp)
                self._create(lease, request)
            else:
                self._create_special(lease, request, *self._special)
        self._publish(pd, self.send_cq, self.recv_cq, self.srq)
        self.registry.auditor.created(self)

    def _check(self, what: str, request: QPRequest) -> None:
        self.pd.require_open(what)
        if request.type not in _TYPES:
            if not isinstance(request.type, int):
                raise TypeError(f"cannot {what}: type must be a QPType, such as QPType.RC, not {request.type!r}")
            fix = "use RC, UC, UD, XRC_SEND, SMI or GSI; an XRC_RECV QP comes from its XRC domain"
            raise UnsupportedError(what, f"a PD cannot make a QP of type {request.type}", fix)
        self.type = _TYPES[request.type]
        if self.type is QPType.SMI:
            require_infiniband(self.engine, what, "subnet management, and so no QP0")
        self.send_cq: CompletionQueue = self.sibling(what, "send_cq", request.send_cq, CompletionQueue)
        self.recv_cq: CompletionQueue | None = None
        self.srq: SharedReceiveQueue | None = None
        if self.type is QPType.XRC_SEND:
            self.device.require_feature("create an XRC QP", "xrc")
            return
        recv_cq = self.send_cq if request.recv_cq is None else request.recv_cq
        self.recv_cq = self.sibling(what, "recv_cq", recv_cq, CompletionQueue)
        if request.srq is not None:
            self.srq = self.sibling(what, "srq", request.srq, SharedReceiveQueue)
            if self.srq.xrcd is not None:
                raise Refusal(what, f"{self.srq} belongs to an XRC domain", "give the QP a plain SRQ")

    def _create(self, lease: Lease, request: QPRequest) -> None:
        fields = {
            "type": self.type,
            "number": self.qp_num,
            "port": self._special[0] if self._special else 0,
            "pd": self.pd.number,
            "space": self.context.process.space,
            "send_cq": self.send_cq.ref,
            "recv_cq": self.recv_cq.ref if self.recv_cq else 0,
            "srq": self.srq.ref if self.srq else 0,
            "cap": self.cap,
            "sq_sig_all": self.sq_sig_all,
            "blocks_own_multicast": bool(request.block_own_multicast),
            "program": program_number(self.context.process.name),
            "cookie": self.handle,
        }
        self.ref = create_in_engine(self.device, lease.what, fields)

    def _create_special(self, lease: Lease, request: QPRequest, port_num: int, qp_num: int) -> None:
        device, port = self.device, self.device.ports[port_num]
        if (port_num, qp_num) in device.special_qps:
            raise BusyError(lease.what, f"{port} already has its QP{qp_num}", "close that one first")
        self.qp_num = qp_num
        device.special_qps.add((port_num, qp_num))
        try:
            if self.type is QPType.GSI and not self.context.from_boot:
                device.quirks.define_qp1(port)
                self._check(lease.what, request)  # other tasks may have run
            self._create(lease, request)
        except BaseException:
            self._vacate(port_num, qp_num)
            raise

    def _vacate(self, port_num: int, qp_num: int) -> None:
        self.device.special_qps.remove((port_num, qp_num))
        if qp_num == QPType.GSI:
            self.device.quirks.forget_qp1(self.device.ports[port_num])

    def slots_on(self, cq: Resource) -> int:
        receives = self.srq.max_wr if self.srq else self.cap.max_recv_wr
        return (self.cap.max_send_wr if cq is self.send_cq else 0) + (receives if cq is self.recv_cq else 0)

    # Posting

    def post_recv(self, into: Memory = None, *, wr_id: int = 0) -> None:
        """Post a receive, on an RC, UC or UD QP in any state but RESET.

        The device owns `into` until the receive completes. A UD receive needs `GRH_SIZE` bytes in front of the payload.

        Raises:
            PostError: The QP is in RESET or has no receive queue of its own, the queue is full, or there are too many
                pieces.
        """
        scalar = self.ref and not self.registry.call_hooks
        if type(into) is MemoryRegion and into.engine is self.engine and into.ref and scalar:
            address, length, lkey = into.iova, into.length, into.lkey
        elif type(into) is SGE and scalar:
            address, length, lkey = into
        else:
            self.post_recvs([RecvWR(into, wr_id)])
            return
        if self.posts_to_note < 0:
            self.registry.callers.note()
        try:
            code = _post_recv_one(self._actor, self.ref, wr_id, address, length, lkey)
        except (OverflowError, TypeError) as error:
            raise bad_number(f"post a receive to {self}", error) from None
        if code:
            raise self._refusal("receive", code)

    def post_send(
        self,
        data: Payload = None,
        *,
        wr_id: int = 0,
        to: Destination | None = None,
        imm: int | None = None,
        invalidate: int | None = None,
        signaled: bool = True,
        solicited: bool = False,
        fence: bool = False,
        srq_num: int = 0,
    ) -> None:
        """Post a SEND, on a QP of any type in RTS.

        The device owns registered memory until the send completes. Bytes are copied at once. `QueuePair` describes the
        other states and keywords.

        Args:
            data: The message.
            to: On UD, the destination, from `AddressHandle.remote`.
            imm: 32 bits of immediate data for the receiver's completion.
            invalidate: An rkey that the receiver is to invalidate. It cannot go with `imm`.

        Raises:
            PostError: The QP is not yet in RTS, its queue is full, or the data exceeds one of `cap`'s limits.
        """
        opcode = _SEND if imm is None else _SEND + _WITH_IMM
        if invalidate is not None:
            if imm is not None:
                raise PostError(f"post a send to {self}", "it has both imm and invalidate", "choose one")
            opcode, imm = Opcode.SEND_WITH_INV, invalidate
        self._post(opcode, data, wr_id, to, signaled, solicited, fence, imm or 0, srq_num)

    def post_write(
        self,
        data: Payload,
        to: RemoteAddress,
        *,
        wr_id: int = 0,
        imm: int | None = None,
        signaled: bool = True,
        solicited: bool = False,
        fence: bool = False,
        srq_num: int = 0,
    ) -> None:
        """Post an RDMA WRITE of `data` to the address `to`, on an RC, UC or XRC QP in RTS.

        The device owns registered memory until the WRITE completes. Bytes are copied at once. The peer's region and QP
        must allow REMOTE_WRITE. With `imm`, the WRITE also consumes one of the peer's receives, and completes it.

        Raises:
            PostError: As for `post_send`.
        """
        opcode = _WRITE if imm is None else _WRITE + _WITH_IMM
        self._post(opcode, data, wr_id, to, signaled, solicited, fence, imm or 0, srq_num)

    def post_read(
        self,
        into: Memory,
        source: RemoteAddress,
        *,
        wr_id: int = 0,
        signaled: bool = True,
        fence: bool = False,
        srq_num: int = 0,
    ) -> None:
        """Post an RDMA READ from the address `source`, on an RC or XRC QP in RTS.

        It reads as many bytes as `into` holds. That memory needs LOCAL_WRITE, and is the device's until the READ
        completes. The peer's region and QP must allow REMOTE_READ.

        Raises:
            PostError: As for `post_send`.
        """
        self._post(_READ, into, wr_id, source, signaled, False, fence, 0, srq_num)

    def _post(
        self,
        opcode: Any,
        data: Payload,
        wr_id: int,
        remote: RemoteAddress | Destination | None,
        signaled: bool,
        solicited: bool,
        fence: bool,
        imm: int,
        srq_num: int,
    ) -> None:
        """Take the scalar call for one SGE on a connected QP, and the general one for the rest."""
        scalar = self.ref and not srq_num and not self.registry.call_hooks
        if type(data) is MemoryRegion and data.engine is self.engine and data.ref:
            address, length, lkey = data.iova, data.length, data.lkey
        elif type(data) is SGE:
            address, length, lkey = data
        else:
            scalar = False
        if remote is None and opcode == _SEND:
            remote_address = rkey = 0
        elif type(remote) is RemoteAddress:
            remote_address, rkey = remote
        else:
            scalar = False
        if not scalar:
            self.post([SendWR(opcode, data, wr_id, remote, signaled, solicited, fence, imm, srq_num=srq_num)])
            return
        flags = SIGNALED if signaled else 0
        if solicited or fence:
            flags |= (SOLICITED if solicited else 0) | (FENCE if fence else 0)
        if self.posts_to_note:
            self.posts_to_note -= 1
            self.registry.callers.note()
        try:
            code = _post_send_one(
                self._actor, self.ref, wr_id, opcode, flags, address, length, lkey, remote_address, rkey, imm
            )
        except (OverflowError, TypeError) as error:
            raise bad_number(f"post a send to {self}", error) from None
        if code:
            raise self._refusal("send", code)

    def _refusal(self, noun: str, code: int) -> PostError:
        cause = Cause.read(lib.hca_last_refusal(self._actor))
        return refusal_from(PostError, self.engine, f"post a {noun} to {self}", code, cause)

    @verb("post_send")
    def post(self, wrs: Iterable[SendWR]) -> None:
        """Post a list of `SendWR` in one call. The states and the ownership of buffers are those of `post_send`.

        Raises:
            PostError: A request was refused. Those before the error's `index` stay posted.
        """
        post_sends(self, wrs)

    @verb("post_recv")
    def post_recvs(self, wrs: Iterable[RecvWR]) -> None:
        """Post a list of `RecvWR` in one call. The states and the ownership of buffers are those of `post_recv`.

        Raises:
            PostError: A request was refused. Those before the error's `index` stay posted.
        """
        post_receives(self, wrs, lib.hca_post_recv)

    def post_fetch_add(
        self, into: Memory, target: RemoteAddress, add: int, *, wr_id: int = 0, signaled: bool = True, srq_num: int = 0
    ) -> None:
        """Atomically add `add` to the number at `target`, on an RC or XRC QP in RTS.

        The number is 8 aligned bytes in host order, and the peer must allow REMOTE_ATOMIC. `into` is 8 registered bytes
        that get the old value. They are the device's until the request completes.

        Raises:
            PostError: As for `post_send`, or the profile lacks `atomics`.
        """
        opcode = Opcode.ATOMIC_FETCH_AND_ADD
        self.post([SendWR(opcode, into, wr_id, target, signaled, compare_add=add, srq_num=srq_num)])

    def post_compare_swap(
        self,
        into: Memory,
        target: RemoteAddress,
        compare: int,
        swap: int,
        *,
        wr_id: int = 0,
        signaled: bool = True,
        srq_num: int = 0,
    ) -> None:
        """Atomically write `swap` at `target` if it holds `compare`, on an RC or XRC QP in RTS.

        `into` gets the old value either way. The buffers and errors are those of `post_fetch_add`.
        """
        opcode = Opcode.ATOMIC_CMP_AND_SWP
        self.post([SendWR(opcode, into, wr_id, target, signaled, compare_add=compare, swap=swap, srq_num=srq_num)])

    def post_atomic_write(self, value: int, to: RemoteAddress, *, wr_id: int = 0, signaled: bool = True) -> None:
        """Atomically write the 64-bit `value` to the 8 aligned bytes at `to`, on an RC QP in RTS.

        Raises:
            PostError: As for `post_send`, or the profile lacks `atomic_write`.
        """
        self.post([SendWR(Opcode.ATOMIC_WRITE, None, wr_id, to, signaled, compare_add=value)])

    def post_invalidate(self, key: int, *, wr_id: int = 0, signaled: bool = True, fence: bool = False) -> None:
        """Invalidate the key of a local type 2 window or fast-registration region, on an RC, UC or XRC QP in RTS.

        Raises:
            PostError: As for `post_send`.
        """
        self.post([SendWR(Opcode.LOCAL_INV, None, wr_id, None, signaled, fence=fence, imm=key)])

    def post_bind(
        self,
        window: MemoryWindow,
        region: Keyed | None,
        access: int = Access.NONE,
        *,
        offset: int = 0,
        length: int | None = None,
        wr_id: int = 0,
        signaled: bool = True,
    ) -> None:
        """Bind a window to part of a region under a new key, on an RC, UC or XRC QP in RTS.

        `window.remote()` gives the new key at once. The region cannot be closed while the window is bound.

        Args:
            window: The window.
            region: A region with MW_BIND access. None unbinds a type 1 window.
            access: What the peer may do through the window.
            offset: Where the window starts in the region.
            length: Its size, by default up to the region's end.

        Raises:
            PostError: As for `post_send`.
        """
        what = "bind a window"
        key, iova = self.sibling(what, "window", window, MemoryWindow).next_key(), 0
        if region is not None:
            iova = self.sibling(what, "region", region, Keyed).iova + offset
            length = region.length - offset if length is None else length
        binding = Binding(window, region, key, access, iova, length or 0)
        self.post([SendWR(Opcode.BIND_MW, None, wr_id, None, signaled, binding=binding)])
        if region is not None:
            window.regions.add(region)
        window.lkey = window.rkey = key
        window.iova, window.length = 0 if access & Access.ZERO_BASED else iova, binding.length

    def post_reg_mr(self, region: FastRegion, access: int, *, wr_id: int = 0, signaled: bool = True) -> None:
        """Make the pages from `FastRegion.map_pages` valid under a new key, on an RC, UC or XRC QP in RTS.

        The region has its new keys at once, so later requests on this QP may use them. Invalidate it before it is
        registered again.

        Raises:
            PostError: As for `post_send`.
        """
        what = "post a fast registration"
        key = self.sibling(what, "region", region, FastRegion).next_key()
        binding = Binding(region, None, key, check_access(what, access), region.iova, region.length)
        self.post([SendWR(Opcode.REG_MR, None, wr_id, None, signaled, binding=binding)])
        region.lkey = region.rkey = key

    # Multicast

    @verb()
    def attach_mcast(self, mgid: bytes, mlid: int = 0) -> None:
        """Make a UD QP, in any state, receive the packets of the group `mgid`. Attaching again does nothing.

        On InfiniBand they reach the port only after `mlid = fabric.sm.join(port, mgid)`. RoCE needs no join, and
        ignores `mlid`. An attached QP cannot be closed.

        Raises:
            Refusal: The QP is not UD, or the GID or the LID is not a multicast one.
            ExhaustedError: The profile's `max_mcast_grp` or `max_mcast_qp_attach` has been reached.
        """
        what, groups = f"attach {self} to a multicast group", self.device.pools.mcast
        self.require_open(what)
        self.device.require_feature(what, "max_mcast_grp")
        if self.type is not QPType.UD:
            raise Refusal(what, "only UD QPs take multicast", "use a UD QP")
        if not is_group(check_gid(what, "mgid", mgid)):
            raise Refusal(what, f"the GID {mgid.hex()} is not a multicast GID", "use one that begins with 0xff")
        if not self.engine.is_ethernet:
            mlid = check_range(what, "mlid", mlid, lib.HCA_FIRST_MULTICAST_LID, lib.HCA_PERMISSIVE_LID - 1)
        if mgid in self._groups:
            return
        groups.require_room(what, mgid)
        require_room(lib.hca_attach_mcast(self._actor, self.ref, mgid), what)
        groups.attach(mgid, self, self.context.process)
        self._groups[mgid] = mlid
        for port in self.device.ports.values():
            if port.netdev:
                port.netdev.network.listen(port)

    def detach_mcast(self, mgid: bytes, mlid: int = 0) -> None:
        """Undo `attach_mcast`.

        Raises:
            Refusal: The QP is not attached with this `mgid` and, on InfiniBand, this `mlid`.
        """
        what = f"detach {self} from a multicast group"
        if self.closed:
            raise self.closed_error(what)
        if check_gid(what, "mgid", mgid) not in self._groups or not (
            self.engine.is_ethernet or self._groups[mgid] == mlid
        ):
            raise Refusal(what, f"it is not attached to {mgid.hex()} with MLID {mlid:#x}")
        lib.hca_detach_mcast(self._actor, self.ref, mgid)
        self.device.pools.mcast.detach(mgid, self)
        del self._groups[mgid]
        for port in self.device.ports.values():
            if port.netdev:
                port.netdev.network.stop_listening(port)

    # Closing

    def _require_unused(self, what: str) -> None:
        if self._groups:
            raise BusyError(what, f"it is attached to {len(self._groups)} multicast group(s)", "detach it first")

    def _discard_completions(self) -> None:
        for cq in filter(None, (self.send_cq, self.recv_cq)):
            cq.discard_stale(self.qp_num)

    def close_with_users(self) -> None:
        if not self.closed and (recorder := self.registry.trace.recorder):
            # Closing a PD, a CQ or a context destroys its QPs with no destroy_qp call, so record one.
            recorder.verb(self.device, self.context.process, "destroy_qp", str(self), {}, None)
        super().close_with_users()

    def _destroy(self) -> None:
        for mgid, mlid in list(self._groups.items()):
            self.detach_mcast(mgid, mlid)
        super()._destroy()
        self._discard_completions()
        if self._special is not None:
            self._vacate(*self._special)


class KeyUse(NamedTuple):
    wr_id: int
    is_send: bool
    is_unfinished: bool  # a send that the device may yet read


def find_key_use(queue: QueuePair | SharedReceiveQueue, lkey: int) -> KeyUse | None:
    """A request that is posted to the queue and may yet need this lkey."""
    use = ffi.new("struct hca_key_use *")
    find = lib.hca_qp_uses_key if isinstance(queue, QueuePair) else lib.hca_srq_uses_key
    return KeyUse(use.wr_id, use.is_send, use.is_unfinished) if find(queue.engine.actor, queue.ref, lkey, use) else None
