"""The subnet administrator, which answers on the built-in SM's port from what that SM knows."""

import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from ..core.mad import Mad, Method, MgmtClass, NodeDescription, NodeInfo, PortInfo, Record, Status
from ..core.mad.datagram import SAHeader
from ..core.sa.records import (
    PACKET_LIFE,
    Denial,
    MCMemberRecord,
    NodeRecord,
    PathRecord,
    PortInfoRecord,
    SAClassPortInfo,
    fit,
    mismatch,
    rate_code,
)
from ..device import Port
from ..device.node import read_sma
from ..sim import Delay, Scheduler, check_delay, to_ns
from .sa_groups import GroupTable
from .sm import SubnetManager

if TYPE_CHECKING:
    from ..core.mad.port import MadPort

_RESPONSE_TIME = 18
_MULTICAST_SUPPORTED = 0x200
_SEND_ONLY_FULL_MEMBERS = 1 << 12
# Fields of a path query that are copied into the answer, and fields that are not matched against it.
_ECHOED = ("service_id", "flow_label", "traffic_class", "qos_class", "sl")
_UNCOMPARED = ("num_paths", "reversible", "sgid", "dgid", "hop_limit")


def _from_sma(port: Port, layout: type[Record], modifier: int = 0) -> bytes:
    return read_sma(port, layout.attribute, modifier)[: layout.size]


class SubnetAdministrator:
    """`fabric.sa`, which answers queries while the built-in SM runs. Its attributes may be changed at any time.

    Attributes:
        silent: If true, it drops every query.
        busy: If true, it answers every query with the status BUSY.
        queries: How many queries have arrived, by name.
        groups: Its multicast groups. `groups.members(mgid)` gives each member port's `JoinState`. Set
            `groups.ipoib_partitions` to a list of P_Keys, and only those have an IPoIB broadcast group.
    """

    def __init__(self, sm: SubnetManager, scheduler: Scheduler) -> None:
        self.silent = False
        self.busy = False
        self.queries: Counter[str] = Counter()
        self.groups = GroupTable(sm)
        self._sm, self._scheduler = sm, scheduler
        self._delay: Delay = 0
        self._changes: defaultdict[int, deque[Mad]] = defaultdict(deque)  # unanswered, by LID
        self._service_ns = self._free_ns = self._waiting = self._starts = 0
        self._sources: dict[type[Record], Callable[[Any], Iterator[Record]]] = {
            SAClassPortInfo: self._class_port_info,
            NodeRecord: self._nodes,
            PortInfoRecord: self._ports,
            PathRecord: self._paths,
            MCMemberRecord: self.groups.records,
        }
        sm.on_stop.append(self._drop_queued)

    def slow(self, delay: Delay = 0, *, each: float = 0) -> None:
        """Answer each query `delay` seconds late. `slow()` restores its speed.

        With `each`, it works that many seconds on one query at a time, so that many at once queue and time out
        together.
        """
        self._delay, self._service_ns = check_delay(delay), to_ns(each)

    def trouble(self) -> str:
        """Say why a query may have gone unanswered, or return an empty string."""
        if not self._sm.running:
            return "The built-in SM is not running."
        if self.silent:
            return "The SA is set to be silent."
        return f"The SA is slow, and has {self._waiting} queries in hand." if self._waiting else ""

    def _drop_queued(self) -> None:
        self._starts += 1
        self._changes.clear()
        self._free_ns = self._waiting = 0

    def receive(self, port: "MadPort", request: Mad) -> None:
        """Take a query that has arrived on a port.

        :meta private:
        """
        if not self._sm.running or port.port is not self._sm.port:
            return
        self.queries[str(request).removeprefix("SA ")] += 1
        if self.silent:
            return
        agent, starts = port.client(MgmtClass.SA), self._starts
        if self.busy:
            agent.reply(request, request.data, Status.BUSY)
            return

        # One port's joins and leaves keep their order, or a repeated leave could undo the join that came after it.
        assert request.sender is not None
        changes = request.method in (Method.SET, Method.DELETE)
        queue = self._changes[request.sender.av.dlid] if changes else deque[Mad]()
        queue.append(request)

        def answer() -> None:
            if starts == self._starts:
                self._waiting -= 1
                oldest = queue.popleft()
                if not agent.closed:
                    assert oldest.sender is not None
                    agent.send(self._response(oldest), oldest.sender)

        self._waiting += 1
        self._free_ns = max(self._free_ns, self._scheduler.now_ns) + self._service_ns
        delay = self._scheduler.pick(self._delay, "the SA's answer")
        self._scheduler.call_at(self._free_ns + to_ns(delay), answer)

    def _response(self, request: Mad) -> Mad:
        try:
            records = self._serve(request)
        except Denial as denial:
            return request.response(request.data, denial.status)
        assert request.layout is not None
        response = request.response(b"".join(map(bytes, records)))
        header = SAHeader.unpack(response.class_header).replace(attribute_offset=request.layout.size // 8, sm_key=0)
        response.class_header = bytes(header.replace(active=request.method == Method.GET_TABLE))
        return response

    def _serve(self, request: Mad) -> list[Record]:
        layout, method = request.layout, request.method
        if request.class_version != 2:
            raise Denial(Status.BAD_VERSION)
        if method not in (Method.GET, Method.GET_TABLE, Method.SET, Method.DELETE):
            raise Denial(Status.UNSUPPORTED_METHOD)
        if layout is None or layout not in self._sources:
            raise Denial(Status.UNSUPPORTED_ATTRIBUTE)
        query = request.read(layout)
        if method == Method.GET_TABLE:
            return list(self._sources[layout](query))
        if method == Method.GET:
            records = list(itertools.islice(self._sources[layout](query), 2))
            if len(records) != 1:
                raise Denial(Status.TOO_MANY_RECORDS if records else Status.NO_RECORDS)
            return records
        if not isinstance(query, MCMemberRecord):
            raise Denial(Status.UNSUPPORTED_ATTRIBUTE)
        assert request.sender is not None
        asker = self._sm.port_by_lid(request.sender.av.dlid)
        if asker is None or asker.gid != query.port_gid:
            raise Denial(Status.REQUEST_INVALID)
        return [(self.groups.join if method == Method.SET else self.groups.leave)(asker, query)]

    # The records

    def _class_port_info(self, query: SAClassPortInfo) -> Iterator[Record]:
        masks = {"capability_mask": _MULTICAST_SUPPORTED, "capability_mask2": _SEND_ONLY_FULL_MEMBERS}
        yield SAClassPortInfo(base_version=1, class_version=2, response_time=_RESPONSE_TIME, **masks)

    def _named(self, query: Record, lid: str, gid: str = "") -> list[Port]:
        """The port that a query names by one of these fields, or else all."""
        given = query.given_fields()
        if gid in given:
            port = self._sm.port_by_guid(int.from_bytes(getattr(query, gid)[8:]))
        elif lid in given:
            port = self._sm.port_by_lid(getattr(query, lid))
        else:
            return self._sm.ports()
        return [port] if port else []

    def _nodes(self, query: NodeRecord) -> Iterator[Record]:
        for port in self._named(query, "lid"):
            key = port.lid.to_bytes(2) + bytes(2)
            record = NodeRecord.unpack(key + _from_sma(port, NodeInfo) + _from_sma(port, NodeDescription))
            if not mismatch(query, record, ignoring=("lid",)):
                yield record

    def _ports(self, query: PortInfoRecord) -> Iterator[Record]:
        for end in self._named(query, "end_port_lid"):
            for number in sorted(end.node.ports) if end.node.is_switch else [end.number]:
                key = end.lid.to_bytes(2) + bytes([number, 0])
                record = PortInfoRecord.unpack(key + _from_sma(end, PortInfo, number)).replace(m_key=0)
                if not mismatch(query, record, ignoring=("end_port_lid", "options")):
                    yield record

    def _paths(self, query: PathRecord) -> Iterator[Record]:
        given = query.given_fields()
        echoed = {name: getattr(query, name) for name in (*_ECHOED, "slid", "dlid") if name in given}
        for source, target in itertools.product(self._named(query, "slid", "sgid"), self._named(query, "dlid", "dgid")):
            if (path := self._sm.path(source, target)) is None:
                continue
            best = PathRecord(sgid=source.gid, dgid=target.gid, slid=source.lid, dlid=target.lid, reversible=1)
            best = best.replace(packet_life=0 if source is target else PACKET_LIFE, **echoed)
            best = fit(query, best, path.mtu, rate_code(path.rate_mbps))
            records = (best.replace(pkey=pkey) for pkey in path.pkeys)
            yield from itertools.islice((one for one in records if not mismatch(query, one, _UNCOMPARED)), 1)
