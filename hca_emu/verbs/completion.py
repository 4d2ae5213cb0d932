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
    """When `status` is not SUCCESS, only wr_id, status, qp_num and vendor_err are defined."""

    __slots__ = ()

    @property
    def ok(self) -> bool:
        return not self.status_code

    @property
    def status(self) -> WCStatus:
        return _STATUSES[self.status_code]

    @property
    def opcode(self) -> WCOpcode:
        return _OPCODES.get(self.opcode_code, WCOpcode.POISONED)

    @property
    def flags(self) -> WCFlags:
        return WCFlags(self.flag_bits)

    @property
    def imm(self) -> int | None:
        return self.imm_data if self.flag_bits & WCFlags.WITH_IMM else None

    @property
    def invalidated_rkey(self) -> int | None:
        return self.imm_data if self.flag_bits & WCFlags.WITH_INV else None

    def explain(self) -> str:
        """How the request ended and, if it failed, why and what to do."""
        return f"request {self.wr_id} on QP {self.qp_num:#x} succeeded."

    def __repr__(self) -> str:
        outcome = f"{self.opcode} byte_len={self.byte_len}" if self.ok else self.status
        return f"<WorkCompletion wr_id={self.wr_id} {outcome} qp_num={self.qp_num:#x}>"


class _FailedCompletion(WorkCompletion):
    engine: Engine
    place: str
    cause: Cause

    def explain(self) -> str:
        subject = f"request {self.wr_id} on QP {self.qp_num:#x} at {self.place}"
        return explain_completion(self.engine, subject, self.status_code, self.cause)


def failed_completion(fields: tuple[int, ...], engine: Engine, place: str, cause: Any) -> WorkCompletion:
    completion = _FailedCompletion(*fields)
    completion.engine, completion.place, completion.cause = engine, place, Cause.read(cause)
    return completion
