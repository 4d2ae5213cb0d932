"""The verbs vocabulary, whose values are libibverbs', and the engine's own enums."""

import enum
from typing import TYPE_CHECKING

from .raw import ffi, lib


def c_names(c_enum: str, prefix: str) -> dict[int, str]:
    """The name of each value of a C enum, in order and without the prefix."""
    return {value: name.removeprefix(prefix) for value, name in sorted(ffi.typeof(f"enum {c_enum}").elements.items())}


class _Named(enum.IntEnum):
    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"{type(self).__name__}.{self.name}"


class QPType(_Named):
    """A QP's transport service, as in `enum ibv_qp_type`. SMI is QP0, and GSI is QP1."""

    SMI = 0
    GSI = 1
    RC = 2
    UC = 3
    UD = 4
    XRC_SEND = 9
    XRC_RECV = 10


class GIDType(_Named):
    """The protocol of a GID table's entry, as in `enum ibv_gid_type`."""

    IB = 0
    ROCE_V1 = 1
    ROCE_V2 = 2

    @property
    def label(self) -> str:
        """Its name in messages, such as "RoCE v2"."""
        return ("InfiniBand", "RoCE v1", "RoCE v2")[self]


class QPState(_Named):
    """A QP's state, as in `enum ibv_qp_state`."""

    RESET = 0
    INIT = 1
    RTR = 2
    RTS = 3
    SQD = 4
    SQE = 5
    ERR = 6


class MigrationState(_Named):
    """The state of automatic path migration, as in `enum ibv_mig_state`."""

    MIGRATED = 0
    REARM = 1
    ARMED = 2


class MTU(_Named):
    """The largest payload of a packet, as in `enum ibv_mtu`."""

    MTU_256 = 1
    MTU_512 = 2
    MTU_1024 = 3
    MTU_2048 = 4
    MTU_4096 = 5

    @property
    def bytes(self) -> int:
        """Its size in bytes."""
        return 128 << self.value


MTU_BY_BYTES = {mtu.bytes: mtu for mtu in MTU}

# The bit of the attribute mask for each keyword of QueuePair.modify, lowest first. Most are named as in C.
_KEYWORDS = {
    "ACCESS_FLAGS": "access",
    "PORT": "port_num",
    "MAX_QP_RD_ATOMIC": "max_rd_atomic",
    "DEST_QPN": "dest_qp_num",
}
MASK_BITS = {_KEYWORDS.get(name, name.lower()): bit for bit, name in c_names("hca_qp_mask", "HCA_QP_").items()}


class Access(enum.IntFlag):
    """The access flags of a region, a window or a QP. ALL is local write with the three remote rights."""

    NONE = 0
    LOCAL_WRITE = 1 << 0
    REMOTE_WRITE = 1 << 1
    REMOTE_READ = 1 << 2
    REMOTE_ATOMIC = 1 << 3
    MW_BIND = 1 << 4
    ZERO_BASED = 1 << 5
    ON_DEMAND = 1 << 6
    HUGETLB = 1 << 7
    RELAXED_ORDERING = 1 << 20
    ALL = LOCAL_WRITE | REMOTE_WRITE | REMOTE_READ | REMOTE_ATOMIC


class Opcode(_Named):
    """The operation of a send-queue request, as in `enum ibv_wr_opcode`. REG_MR is the kernel's."""

    RDMA_WRITE = 0
    RDMA_WRITE_WITH_IMM = 1
    SEND = 2
    SEND_WITH_IMM = 3
    RDMA_READ = 4
    ATOMIC_CMP_AND_SWP = 5
    ATOMIC_FETCH_AND_ADD = 6
    LOCAL_INV = 7
    BIND_MW = 8
    SEND_WITH_INV = 9
    ATOMIC_WRITE = 15
    REG_MR = 32


class WCStatus(_Named):
    """How a work request ended, as in `enum ibv_wc_status`."""

    SUCCESS = 0
    LOC_LEN_ERR = 1
    LOC_QP_OP_ERR = 2
    LOC_EEC_OP_ERR = 3
    LOC_PROT_ERR = 4
    WR_FLUSH_ERR = 5
    MW_BIND_ERR = 6
    BAD_RESP_ERR = 7
    LOC_ACCESS_ERR = 8
    REM_INV_REQ_ERR = 9
    REM_ACCESS_ERR = 10
    REM_OP_ERR = 11
    RETRY_EXC_ERR = 12
    RNR_RETRY_EXC_ERR = 13
    LOC_RDD_VIOL_ERR = 14
    REM_INV_RD_REQ_ERR = 15
    REM_ABORT_ERR = 16
    INV_EECN_ERR = 17
    INV_EEC_STATE_ERR = 18
    FATAL_ERR = 19
    RESP_TIMEOUT_ERR = 20
    GENERAL_ERR = 21


class WCOpcode(_Named):
    """The operation that completed, as in `enum ibv_wc_opcode`. POISONED stands for an undefined value."""

    SEND = 0
    RDMA_WRITE = 1
    RDMA_READ = 2
    COMP_SWAP = 3
    FETCH_ADD = 4
    BIND_MW = 5
    LOCAL_INV = 6
    ATOMIC_WRITE = 9
    REG_MR = 32
    RECV = 128
    RECV_RDMA_WITH_IMM = 129
    POISONED = 255


class WCFlags(enum.IntFlag):
    """What came with a received message, as in `enum ibv_wc_flags`."""

    GRH = 1 << 0
    WITH_IMM = 1 << 1
    WITH_INV = 1 << 3


class EventType(_Named):
    """The type of an asynchronous event, as in `enum ibv_event_type`."""

    CQ_ERR = 0
    QP_FATAL = 1
    QP_REQ_ERR = 2
    QP_ACCESS_ERR = 3
    COMM_EST = 4
    SQ_DRAINED = 5
    PATH_MIG = 6
    PATH_MIG_ERR = 7
    DEVICE_FATAL = 8
    PORT_ACTIVE = 9
    PORT_ERR = 10
    LID_CHANGE = 11
    PKEY_CHANGE = 12
    SM_CHANGE = 13
    SRQ_ERR = 14
    SRQ_LIMIT_REACHED = 15
    QP_LAST_WQE_REACHED = 16
    CLIENT_REREGISTER = 17
    GID_CHANGE = 18


PORT_EVENTS = frozenset(
    {
        EventType.PORT_ACTIVE,
        EventType.PORT_ERR,
        EventType.LID_CHANGE,
        EventType.PKEY_CHANGE,
        EventType.SM_CHANGE,
        EventType.CLIENT_REREGISTER,
        EventType.GID_CHANGE,
    }
)


class PortState(_Named):
    """A port's logical state, as in `enum ibv_port_state`."""

    DOWN = 1
    INIT = 2
    ARMED = 3
    ACTIVE = 4


class PhysState(_Named):
    """A port's physical state, as in PortInfo."""

    SLEEP = 1
    POLLING = 2
    DISABLED = 3
    TRAINING = 4
    LINK_UP = 5


# The engine's own enums, with the members that Python refers to. Action.DROP has the value of HCA_ACTION_DROP, and
# MRKind.PINNED that of HCA_MR_PINNED. To mypy these are calls of IntEnum, so it checks every use of a member.
if TYPE_CHECKING:
    from enum import IntEnum as _FromC
else:

    def _FromC(name, members):
        prefix = f"HCA_{name.removesuffix('Kind').upper()}_"
        return _Named(name, {member: getattr(lib, prefix + member) for member in members.split()})


Action = _FromC("Action", "DROP DELAY DUPLICATE CORRUPT FLIP_BIT FAIL_SEND FAIL_RECV")
FindingKind = _FromC(
    "FindingKind", "BUFFER_CHANGED SENT_EARLY LID_UNKNOWN CQ_TOO_SMALL ASLEEP POLLED_LATE STALE_REGION"
)
MRKind = _FromC("MRKind", "PINNED ON_DEMAND")
NetworkKind = _FromC("NetworkKind", "INFINIBAND ROCE_V1 IPV4 IPV6")
PacketKind = _FromC(
    "PacketKind", "SEND WRITE READ COMPARE_SWAP FETCH_ADD ATOMIC_WRITE READ_RESPONSE ATOMIC_ACK RNR_NAK"
)
ReportKind = _FromC(
    "ReportKind",
    "EVENT CQ_READY CHANNEL PORT_STATE SEND_FAILED RECV_FAILED SEND_REFUSED SRQ_REFUSED FINDING TRACE HELD TRIPPED",
)
Why = _FromC(
    "Why",
    "NOTHING WRONG_ATTRIBUTES QP_NOT_READY KEY_RANGE NOT_MAPPED MISALIGNED NO_SUCH_GID WRONG_SGID DROPPED_BY_RULE "
    "FAILED_BY_RULE DEVICE_FAILED",
)
PACKET_NAMES = c_names("hca_packet_kind", "HCA_PACKET_")
CAUSE_NAMES = c_names("hca_cause_code", "HCA_WHY_")
