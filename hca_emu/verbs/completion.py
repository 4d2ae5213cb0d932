"""Work completions."""

import struct
from typing import Any, NamedTuple

from .._engine import Cause, Engine
from .._engine.enums import WCFlags, WCOpcode, WCStatus
from ..errors import explain_completion

_STATUSES = tuple(WCStatus)
_OPCODES = {opcode.value: opcode for opcode in WCOpcode}


class _Fields(NamedTuple):
    """The head of struct hca_wc, as unpack_wc gives it."""

    wr_id: int
    timestamp_ns: int
    byte_len: int
    imm_data: int
    qp_num: int
    src_qp: int
    slid: int
    pkey_index: int
    status_code: int
    opcode_code: int
    flag_bits: int
    sl: int
    dlid_path_bits: int
    vendor_err: int


unpack_wc = struct.Struct("QqIIIIHHBBBBBB").unpack_from
STATUS_FIELD = _Fields._fields.index("status_code")


class WorkCompletion(_Fields):
    """The outcome of a work request, as in `struct ibv_wc`.

    `ok`, `status`, `wr_id`, `qp_num` and `vendor_err` are always defined. Only a successful completion also has
    `opcode`, `byte_len`, `flags`, `imm`, `invalidated_rkey`, `src_qp`, `slid`, `sl`, `pkey_index`, `dlid_path_bits`
    and, on a CQ with timestamps, `timestamp_ns`.
    """

    __slots__ = ()

    @property
    def ok(self) -> bool:
        """Whether the status is SUCCESS."""
        return not self.status_code

    @property
    def status(self) -> WCStatus:
        """How the request ended."""
        return _STATUSES[self.status_code]

    @property
    def opcode(self) -> WCOpcode:
        """The kind of request. After a failure it is undefined, and some profiles make it POISONED."""
        return _OPCODES.get(self.opcode_code, WCOpcode.POISONED)

    @property
    def flags(self) -> WCFlags:
        """Whether the message came with a GRH, with immediate data or with a key to invalidate."""
        return WCFlags(self.flag_bits)

    @property
    def imm(self) -> int | None:
        """The immediate data that came with the message, or None."""
        return self.imm_data if self.flag_bits & WCFlags.WITH_IMM else None

    @property
    def invalidated_rkey(self) -> int | None:
        """The rkey that the message invalidated, or None."""
        return self.imm_data if self.flag_bits & WCFlags.WITH_INV else None

    def explain(self) -> str:
        """Say how the request ended and, if it failed, why and what to do about it."""
        return f"request {self.wr_id} on QP {self.qp_num:#x} succeeded."

    def __repr__(self) -> str:
        outcome = f"{self.opcode} byte_len={self.byte_len}" if self.ok else self.status
        return f"<WorkCompletion wr_id={self.wr_id} {outcome} qp_num={self.qp_num:#x}>"


class _FailedCompletion(WorkCompletion):
    engine: Engine
    device_name: str
    cause: Cause

    def explain(self) -> str:
        subject = f"request {self.wr_id} on QP {self.qp_num:#x} at {self.device_name}"
        return explain_completion(self.engine, subject, self.status_code, self.cause)


def failed_completion(fields: tuple[int, ...], engine: Engine, device_name: str, cause: Any) -> WorkCompletion:
    completion = _FailedCompletion(*fields)
    completion.engine, completion.device_name, completion.cause = engine, device_name, Cause.read(cause)
    return completion
