"""The messages of communication management. "Local" is always the sender."""

import enum

from ..mad.datagram import MgmtClass
from ..mad.record import Bits, Octets, Record, Reserved


class RejectReason(enum.IntEnum):
    """The reason in a REJ, like the kernel's `ib_cm_rej_reason`."""

    NO_QP = 1
    NO_EEC = 2
    NO_RESOURCES = 3
    TIMEOUT = 4
    UNSUPPORTED = 5
    INVALID_COMM_ID = 6
    INVALID_COMM_INSTANCE = 7
    INVALID_SERVICE_ID = 8
    INVALID_TRANSPORT_TYPE = 9
    STALE_CONNECTION = 10
    RDC_DOES_NOT_EXIST = 11
    INVALID_GID = 12
    INVALID_LID = 13
    INVALID_SL = 14
    INVALID_TRAFFIC_CLASS = 15
    INVALID_HOP_LIMIT = 16
    INVALID_PACKET_RATE = 17
    INVALID_ALT_GID = 18
    INVALID_ALT_LID = 19
    INVALID_ALT_SL = 20
    INVALID_ALT_TRAFFIC_CLASS = 21
    INVALID_ALT_HOP_LIMIT = 22
    INVALID_ALT_PACKET_RATE = 23
    PORT_CM_REDIRECT = 24
    PORT_REDIRECT = 25
    INVALID_MTU = 26
    INSUFFICIENT_RESPONDER_RESOURCES = 27
    CONSUMER_DEFINED = 28
    INVALID_RNR_RETRY = 29
    DUPLICATE_LOCAL_COMM_ID = 30
    INVALID_CLASS_VERSION = 31
    INVALID_FLOW_LABEL = 32
    INVALID_ALT_FLOW_LABEL = 33


class SIDRStatus(enum.IntEnum):
    """The status in a SIDR_REP, like the kernel's `ib_cm_sidr_status`."""

    SUCCESS = 0
    UNSUPPORTED = 1
    REJECTED = 2
    NO_QP = 3
    REDIRECT = 4
    UNSUPPORTED_VERSION = 5


class Answered(enum.IntEnum):
    """Which message an MRA or a REJ answers."""

    REQ = 0
    REP = 1
    OTHER = 2


def seconds(code: int) -> float:
    """A time code as Linux rounds it, to a power of two of milliseconds."""
    return (1 << max(code - 8, 0)) / 1000


class Addressed(Record):
    local_comm_id = Bits(32)
    remote_comm_id = Bits(32)


class REQ(Record, mgmt_class=MgmtClass.CM, attribute=0x10):
    """A request for a connection. In every CM message, "local" means the sender."""

    local_comm_id = Bits(32)
    _1 = Reserved(8)
    vendor_id = Bits(24)
    service_id = Bits(64)
    ca_guid = Bits(64)
    _2 = Reserved(32)
    qkey = Bits(32)
    qp_num = Bits(24)
    responder_resources = Bits(8)
    local_eecn = Bits(24)
    initiator_depth = Bits(8)
    remote_eecn = Bits(24)
    remote_response_timeout = Bits(5)
    transport = Bits(2)
    flow_control = Bits(1)
    starting_psn = Bits(24)
    local_response_timeout = Bits(5)
    retry_count = Bits(3)
    pkey = Bits(16)
    mtu = Bits(4)
    rdc_exists = Bits(1)
    rnr_retry_count = Bits(3)
    max_cm_retries = Bits(4)
    srq = Bits(1)
    extended_transport = Bits(3)
    local_lid = Bits(16)
    remote_lid = Bits(16)
    local_gid = Octets(16)
    remote_gid = Octets(16)
    flow_label = Bits(20)
    _3 = Reserved(6)
    rate = Bits(6)
    traffic_class = Bits(8)
    hop_limit = Bits(8)
    sl = Bits(4)
    subnet_local = Bits(1)
    _4 = Reserved(3)
    ack_timeout = Bits(5)
    _5 = Reserved(3)
    alt_local_lid = Bits(16)
    alt_remote_lid = Bits(16)
    alt_local_gid = Octets(16)
    alt_remote_gid = Octets(16)
    alt_flow_label = Bits(20)
    _6 = Reserved(6)
    alt_rate = Bits(6)
    alt_traffic_class = Bits(8)
    alt_hop_limit = Bits(8)
    alt_sl = Bits(4)
    alt_subnet_local = Bits(1)
    _7 = Reserved(3)
    alt_ack_timeout = Bits(5)
    _8 = Reserved(3)
    private_data = Octets(92)


class MRA(Addressed, mgmt_class=MgmtClass.CM, attribute=0x11):
    """A message receipt acknowledgement, which asks the peer to wait longer."""

    answers = Bits(2)
    _1 = Reserved(6)
    service_timeout = Bits(5)
    _2 = Reserved(3)
    private_data = Octets(222)


class REJ(Addressed, mgmt_class=MgmtClass.CM, attribute=0x12):
    """A rejection of a connection."""

    answers = Bits(2)
    _1 = Reserved(6)
    info_length = Bits(7)
    _2 = Reserved(1)
    reason = Bits(16)
    info = Octets(72)
    private_data = Octets(148)


class REP(Addressed, mgmt_class=MgmtClass.CM, attribute=0x13):
    """The reply that accepts a REQ."""

    qkey = Bits(32)
    qp_num = Bits(24)
    _1 = Reserved(8)
    local_eecn = Bits(24)
    _2 = Reserved(8)
    starting_psn = Bits(24)
    _3 = Reserved(8)
    responder_resources = Bits(8)
    initiator_depth = Bits(8)
    target_ack_delay = Bits(5)
    failover = Bits(2)
    flow_control = Bits(1)
    rnr_retry_count = Bits(3)
    srq = Bits(1)
    _4 = Reserved(4)
    ca_guid = Bits(64)
    private_data = Octets(196)


class RTU(Addressed, mgmt_class=MgmtClass.CM, attribute=0x14):
    """Ready to use: the answer to a REP."""

    private_data = Octets(224)


class DREQ(Addressed, mgmt_class=MgmtClass.CM, attribute=0x15):
    """A request to disconnect."""

    remote_qp_num = Bits(24)
    _1 = Reserved(8)
    private_data = Octets(220)


class DREP(Addressed, mgmt_class=MgmtClass.CM, attribute=0x16):
    """The reply to a DREQ."""

    private_data = Octets(224)


class SIDR_REQ(Record, mgmt_class=MgmtClass.CM, attribute=0x17):
    """A service id resolution request, which asks for a datagram service's QP number and Q_Key."""

    request_id = Bits(32)
    pkey = Bits(16)
    _1 = Reserved(16)
    service_id = Bits(64)
    private_data = Octets(216)


class SIDR_REP(Record, mgmt_class=MgmtClass.CM, attribute=0x18):
    """The reply to a SIDR_REQ."""

    request_id = Bits(32)
    status = Bits(8)
    info_length = Bits(8)
    _1 = Reserved(16)
    qp_num = Bits(24)
    _2 = Reserved(8)
    service_id = Bits(64)
    qkey = Bits(32)
    info = Octets(72)
    private_data = Octets(136)
