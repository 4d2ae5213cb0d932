"""What the two ends of a connection offer each other, and the QP attributes that follow."""

import dataclasses
from typing import NamedTuple, Self

from ..._engine import PERMISSIVE_LID
from ..._engine.enums import MTU, Access, QPState, QPType
from ...device import Device, Port
from ...errors import Refusal
from ...verbs import QPChanges
from ..mad.datagram import MadAddress
from ..sa.records import EXACT_SELECTORS, PathRecord, find_pkey
from .messages import REP, REQ

RESPONSE_TIMEOUT = 20  # a time code: 4 s
CM_RETRIES = 15
# The transport and extended transport of a REQ, by the type of the QP that sends it.
_TRANSPORTS = {QPType.RC: (0, 0), QPType.UC: (1, 0), QPType.XRC_SEND: (3, 1)}
_PATH_FIELDS = ("flow_label", "hop_limit", "traffic_class", "pkey", "sl", "mtu", "rate")  # a REQ has them too
_PASSIVE_TYPES = {code: QPType.XRC_RECV if kind is QPType.XRC_SEND else kind for kind, code in _TRANSPORTS.items()}


class ConnParam(NamedTuple):
    """The parameters that one end offers, like `rdma_conn_param`.

    In an event they are the peer's, with the two depths swapped so that they apply to this end.

    Attributes:
        qp_num: The QP to connect.
        private_data: Bytes for the peer, which are copied into the message and arrive padded with zeros.
        responder_resources: How many READs and atomics this end serves at once.
        initiator_depth: How many it has outstanding at once.
        flow_control: Whether it supports end-to-end credits.
        retry_count: The `retry_cnt` of both QPs. Only the active end's counts.
        rnr_retry_count: The `rnr_retry` of the peer's QP.
        srq: Whether the QP has an SRQ.
    """

    qp_num: int = 0
    private_data: bytes = b""
    responder_resources: int = 0
    initiator_depth: int = 0
    flow_control: int = 1
    retry_count: int = 7
    rnr_retry_count: int = 7
    srq: int = 0

    @classmethod
    def offered_by(cls, message: REQ | REP, qp_num: int) -> Self:
        """Read the peer's parameters from its REQ or REP.

        :meta private:
        """
        retry_count = message.retry_count if isinstance(message, REQ) else 0
        fields = {name: getattr(message, name) for name in ("private_data", "flow_control", "rnr_retry_count", "srq")}
        fields |= {"responder_resources": message.initiator_depth, "initiator_depth": message.responder_resources}
        return cls(qp_num, retry_count=retry_count, **fields)

    def common_fields(self) -> dict[str, int | bytes]:
        """Return the fields that a REQ and a REP both have.

        :meta private:
        """
        return {name: value for name, value in self._asdict().items() if name != "retry_count"}


def passive_type(req: REQ) -> QPType | None:
    return _PASSIVE_TYPES.get((req.transport, req.extended_transport))


def path_back(req: REQ) -> PathRecord:
    """The path of a REQ as its receiver sees it."""
    return PathRecord(
        service_id=req.service_id,
        dgid=req.local_gid,
        sgid=req.remote_gid,
        dlid=req.local_lid,
        slid=req.remote_lid,
        reversible=1,
        packet_life=max(req.ack_timeout - 1, 0),
        **{name: getattr(req, name) for name in _PATH_FIELDS},
        **EXACT_SELECTORS,
    )


def _ack_timeout(ack_delay: int, packet_life: int) -> int:
    """The time code nearest to a round trip plus the HCA's delay."""
    longer, shorter = max(packet_life + 1, ack_delay), min(packet_life + 1, ack_delay)
    return min(longer + (shorter >= longer - 1), 31)


@dataclasses.dataclass
class NegotiatedParameters:
    """Filled in as the REQ and the REP pass. Each end chooses the PSN that it will receive first, as Linux does."""

    port: Port
    path: PathRecord
    qp_type: QPType
    rq_psn: int
    sq_psn: int = 0
    qp_num: int = 0
    peer: ConnParam | None = None
    responder_resources: int = 0
    initiator_depth: int = 0
    retry_count: int = 0
    ack_timeout: int = 0

    def __post_init__(self) -> None:
        assert isinstance(self.port.node, Device)
        self.device = self.port.node
        index = find_pkey(self.port, self.path.pkey)
        if index is None:
            why = f"{self.port} is not in its partition, {self.path.pkey:#06x}"
            raise Refusal("use a path", why, "resolve it again")
        self.pkey_index = index
        self.av = self.path.av(self.port)
        self.mad_address = MadAddress(self.av, pkey_index=index)
        self.ack_timeout = min(self.path.packet_life + 1, 31)

    def request(self, service_id: int, offer: ConnParam, response_timeout: int, retries: int) -> REQ:
        if self.qp_type not in _TRANSPORTS:
            raise Refusal("send a REQ", f"a {self.qp_type} QP cannot start a connection", "use RC, UC or XRC_SEND")
        path, (transport, extended) = self.path, _TRANSPORTS[self.qp_type]
        self.qp_num, self.retry_count = offer.qp_num, offer.retry_count
        return REQ(
            service_id=service_id,
            ca_guid=self.device.guid,
            remote_response_timeout=response_timeout,
            local_response_timeout=response_timeout,
            max_cm_retries=retries,
            transport=transport,
            extended_transport=extended,
            starting_psn=self.rq_psn,
            retry_count=offer.retry_count,
            local_lid=PERMISSIVE_LID if self.port.netdev else path.slid,
            remote_lid=PERMISSIVE_LID if self.port.netdev else path.dlid,
            local_gid=path.sgid,
            remote_gid=path.dgid,
            subnet_local=path.hop_limit <= 1,
            ack_timeout=_ack_timeout(self.device.profile.local_ca_ack_delay, path.packet_life),
            **{name: getattr(path, name) for name in _PATH_FIELDS},
            **offer.common_fields(),
        )

    def reply(self, offer: ConnParam) -> REP:
        fields = offer.common_fields()
        if self.qp_type is QPType.XRC_RECV:
            fields |= {"local_eecn": offer.qp_num, "qp_num": 0, "srq": 1, "initiator_depth": 0}
        rep = REP(
            starting_psn=self.rq_psn,
            target_ack_delay=self.device.profile.local_ca_ack_delay,
            ca_guid=self.device.guid,
            **fields,
        )
        self.qp_num = offer.qp_num
        self.set_depths(offer)
        return rep

    def set_depths(self, param: ConnParam) -> None:
        self.responder_resources, self.initiator_depth = param.responder_resources, param.initiator_depth

    def peer_qp_num(self, message: REQ | REP) -> int:
        return message.local_eecn if self.qp_type is QPType.XRC_SEND else message.qp_num

    def take_peer_params(self, message: REQ | REP) -> None:
        self.peer = peer = ConnParam.offered_by(message, self.peer_qp_num(message))
        self.sq_psn = message.starting_psn
        self.set_depths(peer)
        if isinstance(message, REQ):
            self.retry_count = peer.retry_count
        else:
            self.ack_timeout = _ack_timeout(message.target_ack_delay, self.path.packet_life)

    def qp_attributes(self, state: QPState) -> QPChanges:
        changes: QPChanges = {"state": state}
        kind, peer = self.qp_type, self.peer
        if state is QPState.INIT:
            reads = Access.REMOTE_READ | Access.REMOTE_ATOMIC if self.responder_resources else Access.NONE
            changes |= {"access": Access.REMOTE_WRITE | reads, "pkey_index": self.pkey_index}
            changes["port_num"] = self.port.number
        elif peer is None or state not in (QPState.RTR, QPState.RTS):
            why = "the peer's REP has not come" if peer is None else "the CM has them for INIT, RTR and RTS only"
            raise Refusal(f"give the attributes for {state}", why)
        elif state is QPState.RTR:
            changes |= {"av": self.av, "path_mtu": MTU(self.path.mtu), "dest_qp_num": peer.qp_num}
            changes["rq_psn"] = self.rq_psn
            if kind in (QPType.RC, QPType.XRC_RECV):
                changes |= {"max_dest_rd_atomic": self.responder_resources, "min_rnr_timer": 0}
        else:
            changes["sq_psn"] = self.sq_psn
            if kind is not QPType.UC:
                changes["timeout"] = self.ack_timeout
            if kind in (QPType.RC, QPType.XRC_SEND):
                changes |= {"retry_cnt": self.retry_count, "rnr_retry": peer.rnr_retry_count}
                changes["max_rd_atomic"] = self.initiator_depth
        return changes
