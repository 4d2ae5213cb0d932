"""Work requests, and their translation into the engine's structs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from .._engine import Cause
from .._engine.enums import Opcode
from .._engine.raw import ffi, lib
from ..errors import PostError, refusal_from
from .address import SGE, AddressHandle, Destination, RemoteAddress
from .keyed import Keyed
from .resource import Resource

# Registered memory, as one piece or several, or nothing.
Memory: TypeAlias = Keyed | SGE | Sequence[Keyed | SGE] | None
# What a send carries: registered memory, or bytes to copy inline.
Payload: TypeAlias = Memory | bytes | bytearray | memoryview

FENCE: int = lib.HCA_SEND_FENCE
SIGNALED: int = lib.HCA_SEND_SIGNALED
SOLICITED: int = lib.HCA_SEND_SOLICITED
_NEEDS_REMOTE = frozenset(opcode for opcode in Opcode if opcode.name.startswith(("RDMA", "ATOMIC")))


class Binding(NamedTuple):
    """What a BIND_MW or REG_MR request makes `key` stand for."""

    target: Keyed
    region: Keyed | None
    key: int
    access: int
    iova: int
    length: int


class SendWR(NamedTuple):
    """A request for `QueuePair.post`. Its fields mean what the arguments of the `post_` methods do.

    `imm` is also the key to invalidate. `compare_add` is the operand of an atomic, and the value of an ATOMIC_WRITE.
    """

    opcode: Opcode
    data: Payload = None
    wr_id: int = 0
    remote: RemoteAddress | Destination | None = None
    signaled: bool = True
    solicited: bool = False
    fence: bool = False
    imm: int = 0
    compare_add: int = 0
    swap: int = 0
    srq_num: int = 0
    binding: Binding | None = None


class RecvWR(NamedTuple):
    """A request for `post_recvs`: the memory to receive `into`, and the `wr_id` for its completion."""

    into: Memory = None
    wr_id: int = 0


def bad_number(what: str, error: OverflowError | TypeError) -> PostError | TypeError:
    if isinstance(error, TypeError):
        return TypeError(f"cannot {what}: wr_id, imm, addresses, lengths and keys must be integers")
    fix = "wr_id and addresses are unsigned 64-bit numbers; lengths, keys and immediate data have 32 bits"
    return PostError(what, f"a number in the request is out of range ({error})", fix)


def _sge(owner: Resource, what: str, piece: object) -> SGE:
    if isinstance(piece, SGE):
        return piece
    if not isinstance(piece, Keyed):
        raise TypeError(f"cannot {what}: expected a registered region or a slice of one, not {type(piece).__name__}")
    if piece.engine is not owner.engine:
        raise PostError(what, f"{piece} belongs to another fabric", f"register the memory on {owner.device}")
    return piece[:]


def _scatter_list(owner: Resource, what: str, memory: object, keep: list[Any]) -> dict[str, Any]:
    pieces = () if memory is None else memory if type(memory) in (list, tuple) else (memory,)
    assert isinstance(pieces, list | tuple)
    keep.append(ffi.new("struct hca_sge[]", [_sge(owner, what, piece) for piece in pieces]))
    return {"sg_list": keep[-1], "num_sge": len(pieces)}


def _send_fields(qp: Resource, what: str, wr: SendWR, keep: list[Any]) -> dict[str, Any]:
    if not isinstance(wr, SendWR):
        raise TypeError(f"cannot {what}: expected a SendWR, not {type(wr).__name__}")
    flags = (wr.signaled and SIGNALED) | (wr.solicited and SOLICITED) | (wr.fence and FENCE)
    data, remote = wr.data, wr.remote
    if isinstance(data, bytes | bytearray | memoryview):
        if wr.opcode in (Opcode.RDMA_READ, Opcode.ATOMIC_CMP_AND_SWP, Opcode.ATOMIC_FETCH_AND_ADD):
            raise TypeError(f"cannot {what}: {Opcode(wr.opcode)} needs registered memory to put its result in")
        keep.append(ffi.from_buffer(bytes(data)))
        data = SGE(int(ffi.cast("uintptr_t", keep[-1])), len(keep[-1]), 0)
        flags |= lib.HCA_SEND_INLINE
    fields = _scatter_list(qp, what, data, keep)
    fields.update(
        wr_id=wr.wr_id,
        opcode=wr.opcode,
        flags=flags,
        imm_data=wr.imm,
        compare_add=wr.compare_add,
        swap=wr.swap,
        remote_number=wr.srq_num,
    )
    if isinstance(remote, Destination):
        av = qp.sibling(what, "the destination's ah", remote.ah, AddressHandle).struct
        fields.update(av=av, remote_number=remote.qp_num, remote_qkey=remote.qkey, pkey_index=remote.pkey_index)
    elif isinstance(remote, RemoteAddress):
        fields["remote_addr"], fields["rkey"] = remote
    elif remote is not None or wr.opcode in _NEEDS_REMOTE:
        raise TypeError(f"cannot {what}: the remote end must come from mr.remote() or ah.remote(), not {remote!r}")
    if wr.binding is not None:
        target, region, *numbers = wr.binding
        refs = [0 if keyed is None else qp.sibling(what, "a binding", keyed, Keyed).ref for keyed in (target, region)]
        keep.append(ffi.new("struct hca_binding *", refs + numbers))
        fields["binding"] = keep[-1]
    elif wr.opcode in (Opcode.BIND_MW, Opcode.REG_MR):
        raise TypeError(f"cannot {what}: use post_bind or post_reg_mr for {Opcode(wr.opcode)}")
    return fields


def _recv_fields(queue: Resource, what: str, wr: RecvWR, keep: list[Any]) -> dict[str, Any]:
    if not isinstance(wr, RecvWR):
        raise TypeError(f"cannot {what}: expected a RecvWR, not {type(wr).__name__}")
    return _scatter_list(queue, what, wr.into, keep) | {"wr_id": wr.wr_id}


class ReceiveList(list[RecvWR]):
    """Receives of one SGE each, translated once so that posting them again costs nothing. It must not be changed."""

    def __init__(self, pieces: Mapping[int, SGE]) -> None:
        """The keys are the requests' ids."""
        super().__init__(RecvWR(piece, wr_id) for wr_id, piece in pieces.items())
        self._sges = ffi.new("struct hca_sge[]", list(pieces.values()))
        self.structs = ffi.new("struct hca_recv_wr[]", [(wr_id, self._sges + n, 1) for n, wr_id in enumerate(pieces)])


def _post(
    queue: Resource, noun: str, wrs: Iterable[Any], translate: Callable[..., object], ctype: str, post: Any
) -> None:
    structs = wrs.structs if isinstance(wrs, ReceiveList) else None
    what, engine, wrs = f"post a {noun} to {queue}", queue.engine, list(wrs)
    if queue.closed:
        raise queue.closed_error(what)
    keep: list[Any] = []  # what the structs point at
    try:
        structs = structs or ffi.new(ctype, [translate(queue, what, wr, keep) for wr in wrs])
    except (OverflowError, TypeError) as error:
        if what in str(error):  # one of our own, which says more
            raise
        raise bad_number(what, error) from None
    posted = ffi.new("uint32_t *")
    queue.registry.callers.note()
    if wrs and (code := post(engine.actor, queue.ref, structs, len(wrs), posted, engine.why)):
        note = f"The first {posted[0]} of the {len(wrs)} requests were posted" if len(wrs) > 1 else ""
        refusal = refusal_from(PostError, engine, what, code, Cause.read(engine.why), note)
        refusal.index = posted[0]
        raise refusal


def post_sends(qp: Resource, wrs: Iterable[SendWR]) -> None:
    _post(qp, "send", wrs, _send_fields, "struct hca_send_wr[]", lib.hca_post_send)


def post_receives(queue: Resource, wrs: Iterable[RecvWR], post: Any) -> None:
    _post(queue, "receive", wrs, _recv_fields, "struct hca_recv_wr[]", post)
