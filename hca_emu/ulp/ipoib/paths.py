"""Paths: the SA is asked once for each peer's GID, and again when the answer has become stale."""

from typing import TYPE_CHECKING

from ... import Refusal, Timeout, mad, sa
from .connected import Outbound
from .packets import Encapsulation, EtherType, LinkAddress
from .route import Route

if TYPE_CHECKING:
    from .interface import Interface

_QUERY_TIMEOUT = 1


class IPoIBPath(Route):
    """A stale path goes on being used until the new answer comes."""

    def __init__(self, interface: "Interface", gid: bytes) -> None:
        super().__init__(interface, gid)
        self.record: sa.PathRecord | None = None
        self.connections: dict[int, Outbound] = {}  # by the peer's datagram QP
        self._fresh = False
        self._query: sa.Query[sa.PathRecord] | None = None

    def send(self, frame: bytes, to: LinkAddress) -> None:
        interface = self.interface
        # ARP always travels as datagrams.
        if self.record and interface.connects_to(to) and Encapsulation.unpack(frame).ether_type != EtherType.ARP:
            (self.connections.get(to.qp_num) or Outbound(self, to)).submit(frame)
        else:
            super().send(frame, to)

    def refresh(self) -> None:
        if self._fresh or self._query is not None:
            return
        interface, port = self.interface, self.interface.port
        asked = sa.PathRecord(dgid=self.gid, sgid=port.gid, pkey=interface.pkey, num_paths=1, traffic_class=0)
        on_done = interface.work.deferred(self._answered)
        try:
            self._query = interface.host.sa.query(
                mad.Method.GET, asked, port=port, timeout=_QUERY_TIMEOUT, on_done=on_done, patient=True
            )
        except Refusal as refusal:
            self._fail(refusal)

    def _answered(self, query: sa.Query[sa.PathRecord]) -> None:
        if query is not self._query:
            return
        self._query = None
        if query.error is not None:
            self._fail(query.error)
            return
        record = query.records[0]
        if record != self.record:
            self._forget()
            try:
                self.ah = self.interface.pd.create_ah(record.av(self.interface.port))
            except Refusal as refusal:
                self._fail(refusal)
                return
        self.record, self._fresh, self.error = record, True, None
        self.send_waiting()

    def _fail(self, error: OSError) -> None:
        self.error = error
        self.waiting.drop()
        if not isinstance(error, Timeout):
            self._forget()

    def _forget(self) -> None:
        self.record = None
        self.drop_handle()
        for connection in list(self.connections.values()):
            connection.close()

    def make_stale(self) -> None:
        """An answer that is on its way may be out of date too."""
        self._fresh = False
        if self._query is not None:
            self._query.cancel()
            self._query = None
            self.refresh()

    def check_lid(self, lid: int) -> None:
        """No event tells of a peer's new LID, but its packets do."""
        if self.record is not None and self.record.dlid != lid:
            self._fresh = False
            self._forget()

    def close(self) -> None:
        if self._query is not None:
            self._query.cancel()
            self._query = None
        self.waiting.drop()
        self._forget()
