"""The SA's records. The order of the fields, reserved ones included, is that of the component mask."""

import enum
import errno
from typing import Any, TypeVar

from ..._engine.enums import GIDType
from ...device import Port
from ...errors import Refusal, check_type
from ...errors.causes import gid_text
from ...verbs import AddressVector
from ..mad.attributes import ClassPortInfo, NodeDescription, NodeInfo, PortInfo
from ..mad.datagram import MgmtClass, Status
from ..mad.record import Bits, Octets, Record, Reserved

FULL_MEMBER = 0x8000
IPOIB_QKEY = 0x0B1B
PACKET_LIFE = 18  # a time code: 1 s
# Gb/s by rate code.
_GBPS = (2.5, 10, 30, 5, 20, 40, 60, 80, 120, 14, 56, 112, 168, 25, 100, 200, 300, 28, 50, 400, 600, 800, 1200, 1600)
RATES = dict(enumerate(_GBPS, 2))


class Denial(Exception):
    """Within the SA: the status that a request is to get."""

    def __init__(self, status: Status) -> None:
        self.status = status


def rate_code(data_mbps: int) -> int:
    """Up to QDR, rates are named after the signal, which is a quarter faster than the data."""
    codes, gbps = {rate: code for code, rate in RATES.items()}, data_mbps / 1000
    nearest = min(codes, key=lambda rate: abs(rate - gbps))
    return codes.get(gbps) or codes.get(gbps * 1.25) or codes[nearest]


class Selector(enum.IntEnum):
    """How a query's MTU, rate or packet lifetime is compared, like `ib_sa_selector`."""

    GREATER_THAN = 0
    LESS_THAN = 1
    EXACTLY = 2
    BEST = 3


# For a record whose MTU, rate and packet lifetime are actual values, and not bounds.
EXACT_SELECTORS = dict.fromkeys(("mtu_selector", "rate_selector", "packet_life_selector"), Selector.EXACTLY)


class JoinState(enum.IntFlag):
    """The kinds of membership of a multicast group."""

    FULL_MEMBER = 1
    NON_MEMBER = 2
    SEND_ONLY_NON_MEMBER = 4
    SEND_ONLY_FULL_MEMBER = 8


def broadcast_mgid(pkey: int = 0xFFFF) -> bytes:
    """Return the MGID of a partition's IPoIB broadcast group, which by default exists already."""
    return b"\xff\x12\x40\x1b" + (pkey | FULL_MEMBER).to_bytes(2) + bytes(6) + b"\xff" * 4


def find_pkey(port: Port, pkey: int) -> int | None:
    """The index of a partition in the port's table. A full membership is preferred."""
    table = port.pkeys
    keys = (pkey | FULL_MEMBER, pkey & ~FULL_MEMBER) if pkey & ~FULL_MEMBER else ()
    return next((table.index(key) for key in keys if key in table), None)


class SAClassPortInfo(ClassPortInfo, mgmt_class=MgmtClass.SA, attribute=0x01):
    """The SA's ClassPortInfo."""


class _NodeKey(Record):
    lid = Bits(16)
    _key = Reserved(16)


class NodeRecord(_NodeKey, NodeInfo, NodeDescription, mgmt_class=MgmtClass.SA, attribute=0x11):
    """An end port's LID, with the fields of `NodeInfo` and `NodeDescription`."""

    _padding = Reserved(32)


class _PortKey(Record):
    end_port_lid = Bits(16)
    port_num = Bits(8)
    options = Bits(8)


class PortInfoRecord(_PortKey, PortInfo, mgmt_class=MgmtClass.SA, attribute=0x12):
    """A port's LID and number, with the fields of `PortInfo`."""

    _padding = Reserved(32)


class PathRecord(Record, mgmt_class=MgmtClass.SA, attribute=0x35):
    """A path from one port to another, like `sa_path_rec`."""

    service_id = Bits(64, components=2)
    dgid = Octets(16)
    sgid = Octets(16)
    dlid = Bits(16)
    slid = Bits(16)
    raw_traffic = Bits(1)
    _1 = Reserved(3)
    flow_label = Bits(20)
    hop_limit = Bits(8)
    traffic_class = Bits(8)
    reversible = Bits(1)
    num_paths = Bits(7)
    pkey = Bits(16)
    qos_class = Bits(12)
    sl = Bits(4)
    mtu_selector = Bits(2)
    mtu = Bits(6)
    rate_selector = Bits(2)
    rate = Bits(6)
    packet_life_selector = Bits(2)
    packet_life = Bits(6)
    preference = Bits(8)
    _2 = Reserved(48)

    def av(self, port: Port) -> AddressVector:
        """Return the address vector for sending along it from `port`. It has a GRH on RoCE, or if `hop_limit` is set.

        Raises:
            Refusal: On RoCE, `sgid` is not in the port's GID table (EADDRNOTAVAIL).
        """
        if port.netdev:
            return _with_grh(_from_gid(port, self.sgid), self.dgid, self)
        check_type("use a path", "port", port, Port)
        bits = self.slid & (1 << port.query().lmc) - 1
        local = AddressVector(self.dlid, port.number, self.sl, hop_limit=0, src_path_bits=bits, static_rate=self.rate)
        return _with_grh(local, self.dgid, self) if self.hop_limit else local


class MCMemberRecord(Record, mgmt_class=MgmtClass.SA, attribute=0x38):
    """A multicast group, and one port's membership of it."""

    mgid = Octets(16)
    port_gid = Octets(16)
    qkey = Bits(32)
    mlid = Bits(16)
    mtu_selector = Bits(2)
    mtu = Bits(6)
    traffic_class = Bits(8)
    pkey = Bits(16)
    rate_selector = Bits(2)
    rate = Bits(6)
    packet_life_selector = Bits(2)
    packet_life = Bits(6)
    sl = Bits(4)
    flow_label = Bits(20)
    hop_limit = Bits(8)
    scope = Bits(4)
    join_state = Bits(4)
    proxy_join = Bits(1)
    _1 = Reserved(55)

    def av(self, port: Port) -> AddressVector:
        """Return the address vector for sending to the group from `port`.

        Raises:
            Refusal: On RoCE, `port_gid` is not in the port's GID table (EADDRNOTAVAIL).
        """
        if port.netdev:
            return _with_grh(_from_gid(port, self.port_gid), self.mgid, self)
        check_type("address a group", "port", port, Port)
        return _with_grh(AddressVector(self.mlid, port.number, self.sl, static_rate=self.rate), self.mgid, self)


Routed = TypeVar("Routed", PathRecord, MCMemberRecord)


def fit(query: Routed, record: Routed, mtu: int, rate: int) -> Routed:
    """Give `record` the largest MTU and rate, up to these, that the query allows. If it allows none, these."""
    given = query.given_fields()
    if "mtu" in given:
        mtu = next((one for one in range(mtu, 0, -1) if _satisfies(query, given, "mtu", one)), mtu)
    if "rate" in given:
        slower = sorted((code for code in RATES if RATES[code] <= RATES[rate]), key=lambda code: -RATES[code])
        rate = next((one for one in slower if _satisfies(query, given, "rate", one)), rate)
    return record.replace(mtu=mtu, rate=rate, **EXACT_SELECTORS)


def _from_gid(port: Port, gid: bytes) -> AddressVector:
    if (entry := port.find_gid(gid, GIDType.ROCE_V2)) is None:
        why, fix = f"it is not in the GID table of {port}", "wait for PORT_ACTIVE and GID_CHANGE"
        raise Refusal(f"send from {gid_text(gid)}", why, fix, errno=errno.EADDRNOTAVAIL)
    return AddressVector(port_num=port.number, sgid_index=entry.slot)


def _with_grh(av: AddressVector, dgid: bytes, record: PathRecord | MCMemberRecord) -> AddressVector:
    return av._replace(
        dgid=dgid, hop_limit=record.hop_limit, traffic_class=record.traffic_class, flow_label=record.flow_label
    )


def _satisfies(query: Record, given: list[str], name: str, actual: Any) -> bool:
    wanted, selector = getattr(query, name), f"{name}_selector"
    if name == "pkey":
        wanted, actual = wanted | FULL_MEMBER, actual | FULL_MEMBER
    elif name == "rate":
        wanted, actual = RATES.get(wanted, 0), RATES.get(actual, 0)
    elif name == "capability_mask":
        actual &= wanted
    outcomes = (actual > wanted, actual < wanted, actual == wanted, True)
    return bool(outcomes[getattr(query, selector) if selector in given else Selector.EXACTLY])


def mismatch(query: Record, record: Record, ignoring: tuple[str, ...] = ()) -> str | None:
    """The first field given in `query` that `record` does not satisfy."""
    given = query.given_fields()
    compared = (name for name in given if not (name in ignoring or name.endswith("_selector") or name[0] == "_"))
    return next((name for name in compared if not _satisfies(query, given, name, getattr(record, name))), None)
