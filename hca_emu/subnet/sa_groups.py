"""The SA's side of multicast: each group's parameters and members, on top of the SM's MLIDs and trees."""

import dataclasses
import itertools
from collections.abc import Collection, Iterator

from ..core.mad import Status
from ..core.sa.records import (
    FULL_MEMBER,
    IPOIB_QKEY,
    PACKET_LIFE,
    RATES,
    Denial,
    JoinState,
    MCMemberRecord,
    broadcast_mgid,
    find_pkey,
    fit,
    mismatch,
    rate_code,
)
from ..device import Port
from ..errors import ExhaustedError, Refusal
from .sm import SubnetManager

_NEEDED_TO_CREATE = ("qkey", "pkey", "sl", "flow_label", "traffic_class")
_OF_THE_MEMBER = ("mgid", "port_gid", "join_state", "proxy_join", "scope")
_FULL = JoinState.FULL_MEMBER | JoinState.SEND_ONLY_FULL_MEMBER
_DEFAULT_MTU, _DEFAULT_RATE = 4, 3  # OpenSM's: 2048 bytes at 10 Gb/s


@dataclasses.dataclass
class _Entry:
    group: object  # the SM's. If the SM has another now, it has restarted or dropped this one.
    record: MCMemberRecord
    states: dict[Port, int] = dataclasses.field(default_factory=dict)


def _new_record(mgid: bytes, query: MCMemberRecord, mtu: int, rate: int) -> MCMemberRecord:
    chosen = {name: getattr(query, name) for name in (*_NEEDED_TO_CREATE, "hop_limit")}
    life = query.packet_life if "packet_life" in query.given_fields() else PACKET_LIFE
    record = MCMemberRecord(mgid=mgid, scope=mgid[1] & 0xF, packet_life=life, **chosen)
    return fit(query, record.replace(pkey=query.pkey | FULL_MEMBER), mtu, rate)


class GroupTable:
    """`fabric.sa.groups`. A group ends with its last full member, unless it is an IPoIB broadcast group."""

    def __init__(self, sm: SubnetManager) -> None:
        self.ipoib_partitions: Collection[int] | None = None  # the P_Keys that have a broadcast group; None is all
        self._sm = sm
        self._entries: dict[bytes, _Entry] = {}
        self._numbers = itertools.count(1)

    def members(self, mgid: bytes) -> dict[Port, JoinState]:
        entry = self._current(mgid)
        return {port: JoinState(state) for port, state in entry.states.items()} if entry else {}

    def _current(self, mgid: bytes) -> _Entry | None:
        entry, group = self._entries.get(mgid), self._sm.groups.get(mgid)
        if entry is None or group is None or entry.group is not group:
            self._entries.pop(mgid, None)
            return None
        if len(entry.states) > len(group.members):
            entry.states = {port: entry.states[port] for port in group.members if port in entry.states}
        return entry

    def _is_broadcast(self, mgid: bytes) -> bool:
        pkey, partitions = int.from_bytes(mgid[4:6]), self.ipoib_partitions
        return mgid == broadcast_mgid(pkey) and (partitions is None or pkey in [p | FULL_MEMBER for p in partitions])

    def _find(self, mgid: bytes) -> _Entry | None:
        """A broadcast group counts as having always been there."""
        if (entry := self._current(mgid)) or not self._is_broadcast(mgid):
            return entry
        wanted = MCMemberRecord(qkey=IPOIB_QKEY, pkey=int.from_bytes(mgid[4:6]))
        if all(find_pkey(port, wanted.pkey) is None for port in self._sm.ports()):
            return None
        try:
            self._sm.create_group(mgid)
        except ExhaustedError:
            raise Denial(Status.NO_RESOURCES) from None
        return self._enter(_new_record(mgid, wanted, _DEFAULT_MTU, _DEFAULT_RATE))

    def _enter(self, record: MCMemberRecord) -> _Entry:
        group = self._sm.groups[record.mgid]
        self._entries[record.mgid] = entry = _Entry(group, record.replace(mlid=group.mlid))
        return entry

    def records(self, query: MCMemberRecord) -> Iterator[MCMemberRecord]:
        """One for each member, and one with no port for a group that has none."""
        given = query.given_fields()
        for mgid in [query.mgid] if "mgid" in given else list({broadcast_mgid(): None, **self._sm.groups}):
            if entry := self._find(mgid):
                members = [entry.record.replace(port_gid=p.gid, join_state=s) for p, s in entry.states.items()]
                yield from (record for record in members or [entry.record] if not mismatch(query, record))

    def _create(self, port: Port, query: MCMemberRecord) -> MCMemberRecord:
        if not query.join_state & _FULL or (any(query.mgid) and query.mgid[0] != 0xFF):
            raise Denial(Status.REQUEST_INVALID)
        if not set(_NEEDED_TO_CREATE) <= set(query.given_fields()):
            raise Denial(Status.INSUFFICIENT_COMPONENTS)
        mgid = query.mgid if any(query.mgid) else b"\xff\x12\xa0\x1b" + port.gid[:8] + next(self._numbers).to_bytes(4)
        info, given = port.raw_info, query.given_fields()
        mtu = info.active_mtu if "mtu" in given else min(info.active_mtu, _DEFAULT_MTU)
        return _new_record(mgid, query, mtu, rate_code(info.rate_mbps) if "rate" in given else _DEFAULT_RATE)

    def join(self, port: Port, query: MCMemberRecord) -> MCMemberRecord:
        entry = self._find(query.mgid)
        record, info = entry.record if entry else self._create(port, query), port.raw_info
        reachable = record.mtu <= info.active_mtu and RATES[record.rate] <= max(RATES[rate_code(info.rate_mbps)], 10)
        allowed = query.join_state and find_pkey(port, record.pkey) is not None
        if not (reachable and allowed) or mismatch(query, record, ignoring=_OF_THE_MEMBER):
            raise Denial(Status.REQUEST_INVALID)
        if entry is None or port not in entry.states:
            try:
                self._sm.join(port, record.mgid)
            except Refusal as refusal:
                full = isinstance(refusal, ExhaustedError)
                raise Denial(Status.NO_RESOURCES if full else Status.REQUEST_INVALID) from None
        entry = entry or self._enter(record)
        entry.states[port] = entry.states.get(port, 0) | query.join_state
        return entry.record.replace(port_gid=port.gid, join_state=entry.states[port])

    def leave(self, port: Port, query: MCMemberRecord) -> MCMemberRecord:
        entry = self._current(query.mgid)
        if entry is None or not (left := entry.states.get(port, 0) & query.join_state):
            raise Denial(Status.REQUEST_INVALID)
        entry.states[port] &= ~left
        lasts = self._is_broadcast(query.mgid) or any(state & _FULL for state in entry.states.values())
        for member in [port] if lasts else list(entry.states):
            if not (lasts and entry.states[member]):
                del entry.states[member]
                self._sm.leave(member, query.mgid)
        self._current(query.mgid)
        return entry.record.replace(port_gid=port.gid, join_state=left)
