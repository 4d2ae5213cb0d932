"""Channels, CQs, SRQs, QPs and address handles."""

import os

from ..._engine.enums import MASK_BITS, Access, Opcode, QPType
from ...errors import Refusal, UnsupportedError
from ...errors.causes import listed
from ...verbs import (
    AddressVector,
    BaseQP,
    Call,
    CompletionChannel,
    CompletionQueue,
    Context,
    ProtectionDomain,
    QueuePair,
    Resource,
    SharedReceiveQueue,
    XRCDomain,
)
from ..schema import FD_CHANNEL, Fields, Reply, new_qp_attr
from ..session import Session, handles

_WC_STANDARD_FIELDS = 0x7F
_WC_TIMESTAMPS = 1 << 7 | 1 << 11  # by the device's clock, and by the wall clock
_CQ_SINGLE_THREADED, _CQ_IGNORE_OVERRUN = 1, 2
_SRQ_BASIC, _SRQ_XRC = 0, 1
_QP_BLOCK_SELF_MCAST = 1 << 1

# By bit of send_ops_flags. All but the last have their opcode's number.
_SEND_OPS = {int(opcode): opcode for opcode in Opcode if opcode <= Opcode.SEND_WITH_INV} | {12: Opcode.ATOMIC_WRITE}
_SENDS = {Opcode.SEND, Opcode.SEND_WITH_IMM}
_UNRELIABLE_OPS = {
    QPType.UD: _SENDS,
    QPType.UC: {*_SENDS, Opcode.SEND_WITH_INV, Opcode.RDMA_WRITE, Opcode.RDMA_WRITE_WITH_IMM}
    | {Opcode.LOCAL_INV, Opcode.BIND_MW},
}
# The kernel's uverbs layer drops these before the transition table sees them, and perftest counts on that.
_IGNORED_ATTRIBUTES = {
    QPType.XRC_SEND: MASK_BITS["max_dest_rd_atomic"] | MASK_BITS["min_rnr_timer"],
    QPType.XRC_RECV: MASK_BITS["max_rd_atomic"] | MASK_BITS["retry_cnt"] | MASK_BITS["rnr_retry"],
}


def _refuse_unknown_bits(what: str, name: str, bits: int, known: int) -> None:
    if bits & ~known:
        raise UnsupportedError(what, f"the device does not offer the {name} {bits & ~known:#x}", "leave them out")


def _adopt_queue(session: Session, queue: Resource, user_handle: int, **fields: object) -> Reply:
    """`user_handle` is the address that the queue's async events carry."""
    session.event_files[queue.context].enrol(queue, user_handle)
    return Reply(session.adopt(queue, **fields))


@handles
def create_comp_channel(session: Session, context: Context, fd: int) -> Reply:
    kept = os.dup(fd)
    try:
        channel = context.create_comp_channel()
    except Refusal:
        os.close(kept)
        raise
    session.kernel.lend_fd(FD_CHANNEL, channel.id, kept)
    return Reply(session.adopt(channel, fd=kept))


@handles
def create_cq(
    session: Session,
    context: Context,
    user_handle: int,
    cqe: int,
    channel: CompletionChannel | None,
    comp_vector: int,
    wc_flags: int,
    flags: int,
    parent: ProtectionDomain | None,
) -> Reply:
    _refuse_unknown_bits("create a CQ", "wc_flags", wc_flags, _WC_STANDARD_FIELDS | _WC_TIMESTAMPS)
    _refuse_unknown_bits("create a CQ", "flags", flags, _CQ_SINGLE_THREADED | _CQ_IGNORE_OVERRUN)
    cq = context.create_cq(
        cqe,
        channel=channel,
        comp_vector=comp_vector,
        timestamps=bool(wc_flags & _WC_TIMESTAMPS),
        ignore_overrun=bool(flags & _CQ_IGNORE_OVERRUN),
    )
    cq.hold(parent)
    return _adopt_queue(session, cq, user_handle, cqe=cq.cqe)


@handles
def resize_cq(session: Session, cq: CompletionQueue, cqe: int) -> Reply:
    cq.resize(cqe)
    return Reply({"cqe": cq.cqe})


@handles
def create_srq(
    session: Session,
    pd: ProtectionDomain,
    user_handle: int,
    max_wr: int,
    max_sge: int,
    srq_type: int,
    xrcd: XRCDomain | None,
    cq: CompletionQueue | None,
) -> Reply:
    if srq_type == _SRQ_BASIC:
        xrcd = cq = None
    elif srq_type != _SRQ_XRC:
        raise UnsupportedError("create an SRQ", f"the device has no SRQs of type {srq_type}", "use BASIC or XRC")
    elif xrcd is None or cq is None:
        raise Refusal("create an XRC SRQ", "it needs an XRC domain and a CQ", "give both, and set them in comp_mask")
    srq = pd.create_srq(max_wr, max_sge=max_sge, xrcd=xrcd, cq=cq)
    return _adopt_queue(session, srq, user_handle, number=srq.number, max_wr=srq.max_wr, max_sge=srq.max_sge)


@handles
def modify_srq(session: Session, srq: SharedReceiveQueue, resizes: bool, arms: bool, srq_limit: int) -> None:
    if resizes:
        raise Refusal(f"resize {srq}", "the device does not have IBV_DEVICE_SRQ_RESIZE", "create a larger one")
    if arms:
        srq.arm(srq_limit)


@handles
def query_srq(session: Session, srq: SharedReceiveQueue) -> Reply:
    return Reply({"max_wr": srq.max_wr, "max_sge": srq.max_sge, "srq_limit": srq.limit})


def _check_send_ops(what: str, context: Context, qp_type: QPType, bits: int) -> None:
    _refuse_unknown_bits(what, "send_ops_flags", bits, sum(1 << bit for bit in _SEND_OPS))
    wanted = [opcode for bit, opcode in _SEND_OPS.items() if bits >> bit & 1]
    allowed = _UNRELIABLE_OPS.get(qp_type, wanted)
    if lacking := [op.name for op in wanted if op not in allowed or not context.device.opcodes >> op & 1]:
        why = f"this device's {qp_type} QPs do not offer {listed(lacking)}"
        raise UnsupportedError(what, why, "leave that out of send_ops_flags")


@handles
def create_qp(
    session: Session,
    context: Context,
    user_handle: int,
    qp_type: int,
    pd: ProtectionDomain | None,
    xrcd: XRCDomain | None,
    send_cq: CompletionQueue | None,
    recv_cq: CompletionQueue | None,
    srq: SharedReceiveQueue | None,
    cap: Fields,
    sq_sig_all: bool,
    create_flags: int,
    send_ops_flags: int,
) -> Reply:
    what = "create a QP"
    if qp_type not in (QPType.RC, QPType.UC, QPType.UD, QPType.XRC_SEND, QPType.XRC_RECV):
        raise UnsupportedError(what, f"programs cannot have QPs of type {qp_type}", "use RC, UC, UD or XRC")
    kind = QPType(qp_type)
    _refuse_unknown_bits(what, "create_flags", create_flags, _QP_BLOCK_SELF_MCAST)
    if kind is QPType.XRC_RECV:
        if xrcd is None:
            raise Refusal(what, "an XRC_RECV QP needs an XRC domain", "give one, and set it in comp_mask")
        target = xrcd.create_qp()
        return _adopt_queue(session, target, user_handle, qp_num=target.qp_num, posts_to_note=0, cap={})

    if pd is None or send_cq is None or (recv_cq is None and kind is not QPType.XRC_SEND):
        raise Refusal(what, f"its {'pd' if pd is None else 'recv_cq' if send_cq else 'send_cq'} is NULL", "give one")
    if send_ops_flags:
        _check_send_ops(what, context, kind, send_ops_flags)
    qp = pd.create_qp(
        kind,
        send_cq=send_cq,
        recv_cq=recv_cq,
        srq=srq,
        sq_sig_all=sq_sig_all,
        block_own_multicast=bool(create_flags),
        **cap,
    )
    return _adopt_queue(
        session, qp, user_handle, qp_num=qp.qp_num, posts_to_note=qp.posts_to_note, cap=qp.cap._asdict()
    )


@handles
def open_qp(session: Session, xrcd: XRCDomain, user_handle: int, qp_num: int) -> Reply:
    return _adopt_queue(session, xrcd.open_qp(qp_num), user_handle, qp_num=qp_num, posts_to_note=0, cap={})


def _address(av: Fields) -> AddressVector:
    names = AddressVector._fields if av["is_global"] else ("dlid", "port_num", "sl", "src_path_bits", "static_rate")
    return AddressVector(**{name: av[name] for name in names})


@handles
def modify_qp(session: Session, qp: BaseQP, mask: int, attr: Fields) -> None:
    for name, bit in ("av", MASK_BITS["av"]), ("alt_av", MASK_BITS["alt_path"]):
        attr[name] = _address(attr[name]).to_fields(f"modify {qp}") if mask & bit else {}
    attr["access"] &= int(Access.ALL)  # drivers pick out these bits, so programs pass their MR's flags
    qp.modify_struct(new_qp_attr(attr), mask & ~_IGNORED_ATTRIBUTES.get(qp.type, 0))


@handles
def query_qp(session: Session, qp: BaseQP) -> Reply:
    attr = Call("query_qp", qp.context.process, qp).make(qp.query_struct)
    attr.cur_state = attr.state
    return Reply({"attr": attr[0]})


@handles
def attach_mcast(session: Session, qp: QueuePair, gid: Fields, lid: int) -> None:
    qp.attach_mcast(gid["raw"], lid)


@handles
def detach_mcast(session: Session, qp: QueuePair, gid: Fields, lid: int) -> None:
    qp.detach_mcast(gid["raw"], lid)


@handles
def create_ah(session: Session, pd: ProtectionDomain, av: Fields) -> Reply:
    ah = pd.create_ah(_address(av))
    return Reply(session.adopt(ah, dlid=ah.struct.dlid, hop_limit=ah.struct.hop_limit, network=ah.struct.network))


@handles
def av_from_grh(session: Session, context: Context, port_num: int, grh: Fields) -> Reply:
    """`grh` is the 40 bytes in front of a datagram."""
    av = AddressVector.reversing(grh["raw"], context.device.port(port_num))
    return Reply({"av": av.to_fields("answer a datagram")})
