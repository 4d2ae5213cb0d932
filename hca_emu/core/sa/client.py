"""The SA client, as the kernel's ib_sa."""

import errno
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

from ..._engine.enums import EventType
from ...device import Device, Port
from ...errors import Refusal, Timeout, check_function, check_type
from ...errors.causes import gid_text
from ...verbs import AddressVector
from ..host import KernelHost
from ..mad import Mad, MadAddress, MadError, Method, MgmtClass, Record, Send, Status
from .multicast import Groups, Membership, OnChange
from .records import MCMemberRecord, PathRecord, find_pkey

R = TypeVar("R", bound=Record)

_TRIES = 10  # within a query's timeout
_JOIN_HINTS = {
    Status.NO_RESOURCES: ": the subnet has no multicast LID left",
    Status.REQUEST_INVALID: ": the SA refused this port, P_Key or set of group parameters",
    Status.INSUFFICIENT_COMPONENTS: ": there is no such group, and too little was given to create it",
}
_PATH_HINTS = {Status.NO_RECORDS: ": the SM knows no such path, within one partition and between active ports"}
_HINTS: dict[int, Mapping[Any, str]] = {MCMemberRecord.attribute: _JOIN_HINTS, PathRecord.attribute: _PATH_HINTS}


class Query(Generic[R]):
    """A query that is under way, like `ib_sa_query`. `SAClient.query` makes it.

    Attributes:
        records: The answer, once it has come.
        error: Why it failed, if it did: a `Timeout` for silence, and a `MadError` with EINVAL for any refusal.
    """

    send: Send

    def __init__(self, host: KernelHost, record: R, on_done: Callable[["Query[R]"], object] | None) -> None:
        self.records: list[R] = []
        self.error: OSError | None = None
        self._host, self._record, self._on_done = host, record, on_done

    @property
    def done(self) -> bool:
        """Whether it has been answered, has failed or has been cancelled."""
        return self.send.done

    def _subject(self) -> str:
        gid: bytes = getattr(self._record, "dgid", None) or getattr(self._record, "mgid", b"")
        return f" for {gid_text(gid)}" if any(gid) else ""

    def on_response(self, send: Send) -> None:
        """Take the outcome of the MAD, and call `on_done`.

        :meta private:
        """
        response, fabric = send.response, self._host.fabric
        if response is None:
            self.error = send.error
            if isinstance(send.error, Timeout):
                trouble = fabric.sa.trouble()
                self.error = Timeout(f"the query{self._subject()} failed. {send.error}{trouble and ' ' + trouble}")
        elif response.error:
            hint = _HINTS.get(response.attribute, {}).get(response.error, "")
            self.error = MadError.from_response(f"complete {send.mad}{self._subject()}", response, hint)
        else:
            self.records = response.read_table(type(self._record))
        if self._on_done is not None:
            self._on_done(self)

    def cancel(self) -> None:
        """End it without calling `on_done`, like `ib_sa_cancel_query`."""
        self.send.cancel()

    def wait(self) -> list[R]:
        """Block until it ends, and return the records.

        Raises:
            Timeout: The SA did not answer.
            MadError: The SA refused, with the `status` that the error has.
            Refusal: It was cancelled (ECANCELED).
        """
        try:
            self.send.wait()
        except Timeout:
            if self.error is None:  # the caller's own deadline
                raise
        finally:
            self.cancel()
        if self.error is not None:
            raise self.error
        return self.records


class SAClient:
    """`host.sa`, the kernel's ib_sa. It asks whoever has the port's SM LID.

    Wherever `port` is left out, it is `host.port`. The fields that a record is made with are the query. A query is sent
    up to ten times within its `timeout`, which is in seconds.
    """

    def __init__(self, host: KernelHost) -> None:
        self.host = host
        self.groups: dict[Port, Groups] = {}
        self._lost_sm: set[Port] = set()
        host.mad.observers.append(self._observe)

    def _observe(self, event: EventType, port: Port | Device) -> None:
        if isinstance(port, Port) and event is not EventType.GID_CHANGE:
            self._lost_sm.add(port)
            self.host.fabric.scheduler.call_later(0, lambda: self._lost_sm.discard(port))
        for groups in self.groups.values():
            if port in (groups.port, groups.port.node):
                groups.observe(event)

    def query(
        self,
        method: int,
        record: R | type[R],
        *,
        port: Port | None = None,
        timeout: float = 3,
        on_done: Callable[[Query[R]], object] | None = None,
        patient: bool = False,
    ) -> Query[R]:
        """Send a query without blocking. `on_done` gets it when it ends, and must not block.

        A port event drops the client's address handle for the SM, as in Linux, and it is rebuilt later in the same
        instant. A `patient` query rebuilds it at once.

        Raises:
            Refusal: The handle has just been dropped (EAGAIN), or `record` is not one of the SA's.
        """
        mad_port = self.host.mad.port(port)
        port = mad_port.port
        record = record() if isinstance(record, type) else record
        check_type("query the SA", "record", record, Record)
        if on_done is not None:
            check_function("query the SA", "on_done", on_done)
        if record.mgmt_class != MgmtClass.SA:
            raise Refusal("query the SA", f"{type(record).__name__} is not one of its records")
        if port in self._lost_sm and not patient:
            why = f"an event on {port} has dropped the handle to the SM"
            raise Refusal("query the SA", why, "try again in a moment", errno=errno.EAGAIN)
        attributes = port.query()
        av = AddressVector(attributes.sm_lid, port.number, attributes.sm_sl)
        sm = MadAddress(av, pkey_index=find_pkey(port, 0xFFFF) or 0)
        query = Query(self.host, record, on_done)
        query.send = mad_port.client(MgmtClass.SA).send(
            Mad.of(method, record), sm, timeout=timeout / _TRIES, retries=_TRIES - 1, on_done=query.on_response
        )
        return query

    def get(self, record: R | type[R], *, port: Port | None = None, timeout: float = 3) -> R:
        """Block until the one matching record comes, and return it.

        Raises:
            Timeout: The SA did not answer.
            MadError: The SA refused, as it does when no record matches or several do.
        """
        return self.query(Method.GET, record, port=port, timeout=timeout, patient=True).wait()[0]

    def table(self, record: R | type[R], *, port: Port | None = None, timeout: float = 3) -> list[R]:
        """Block until all the matching records come, as in `table(NodeRecord(node_type=1))`. There may be none.

        Raises:
            Timeout: The SA did not answer.
            MadError: The SA refused.
        """
        return self.query(Method.GET_TABLE, record, port=port, timeout=timeout, patient=True).wait()

    def path(self, dgid: bytes, *, port: Port | None = None, timeout: float = 3, **fields: int) -> PathRecord:
        """Block until a path to `dgid` comes, like `ib_sa_path_rec_get`. Keywords are further fields of the query.

        The record's `av(port)` is for `create_ah` or `modify`.

        Raises:
            Timeout: The SA did not answer.
            MadError: There is no such path.
        """
        query = PathRecord(sgid=self.host.mad.choose(port).gid, dgid=dgid, num_paths=1, reversible=1, **fields)
        return self.get(query, port=port, timeout=timeout)

    def join(
        self,
        record: MCMemberRecord,
        on_change: OnChange | None = None,
        *,
        port: Port | None = None,
        rejoin: bool = False,
    ) -> Membership:
        """Join a multicast group without blocking, like `ib_sa_join_multicast`. The caller leaves it.

        The port joins once, however many of its users do. Failures are reported through the `Membership`.

        Args:
            record: The group and the join state, which by default is that of a full member. Creating a group needs
                `qkey`, `pkey`, `sl`, `flow_label` and `traffic_class`.
            on_change: Gets the membership when it is joined and when it fails. It must not block.
            port: The port that joins.
            rejoin: Join again after a port event, which otherwise ends the membership with ENETRESET.
        """
        check_type("join a multicast group", "record", record, MCMemberRecord)
        if on_change is not None:
            check_function("join a multicast group", "on_change", on_change)
        port = self.host.mad.port(port).port
        if port not in self.groups:
            self.groups[port] = Groups(self, port)
        return self.groups[port].join(record, on_change, rejoin)
