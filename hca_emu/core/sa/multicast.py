"""Multicast joins, counted for each port: the SA knows ports, and not who on a host wants a group."""

import errno
import functools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Self

from ..._engine.enums import EventType, PortState
from ...device import Port
from ...errors import Refusal, Timeout
from ...errors.causes import gid_text
from ...sim import Condition
from ..mad import Method
from .records import JoinState, MCMemberRecord, find_pkey, mismatch

if TYPE_CHECKING:
    from .client import Query, SAClient

_LEAVE_ATTEMPTS = 3
_RESETS = (EventType.PORT_ERR, EventType.LID_CHANGE, EventType.SM_CHANGE, EventType.CLIENT_REREGISTER)


OnChange = Callable[["Membership"], object]


class Membership:
    """One user's membership of a group, like `ib_sa_multicast`. `SAClient.join` makes it.

    Attributes:
        record: The SA's answer while it is joined, and otherwise None.
        error: What ended it, if anything has. That may happen after a success.
    """

    def __init__(self, group: "_PortGroup", request: MCMemberRecord, on_change: OnChange | None, rejoin: bool) -> None:
        self.request, self.rejoin = request, rejoin
        self.record: MCMemberRecord | None = None
        self.error: OSError | None = None
        self._group, self._on_change = group, on_change
        self._changed = Condition(group.port.node.scheduler)

    def __repr__(self) -> str:
        return f"<Membership of {self._group}: {'ended' if self.error else 'joined' if self.record else 'joining'}>"

    def complete(self, record: MCMemberRecord | None, error: OSError | None) -> None:
        """Take the outcome of a join, and call `on_change`.

        :meta private:
        """
        if self.error is None:
            self.record, self.error = record, error
            if error is not None:
                self._group.members.remove(self)
            self._changed.notify_all()
            if self._on_change is not None:
                self._on_change(self)

    def wait(self) -> MCMemberRecord:
        """Block until it is joined, and return the SA's record.

        Raises:
            Timeout: The SA did not answer.
            MadError: The SA refused.
            Refusal: The group has other parameters, a port event ended the membership (ENETRESET), or it was left
                (ECANCELED).
        """
        self._changed.wait_for(lambda: self.record or self.error, f"the SA to join {self._group}")
        if self.error is not None:
            raise self.error
        assert self.record is not None
        return self.record

    def leave(self) -> None:
        """End it without blocking, like `ib_sa_free_multicast`. `on_change` is not called again."""
        self._on_change = None
        self.complete(None, Refusal(f"use {self._group}", "it was left", errno=errno.ECANCELED))
        self._group.work_soon()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.leave()


class _PortGroup:
    """It has one query under way at a time: joins first, then leaving what nobody wants."""

    def __init__(self, groups: "Groups", mgid: bytes) -> None:
        self.port, self.mgid = groups.port, mgid
        self.members: list[Membership] = []
        self.record: MCMemberRecord | None = None
        self.pkey_index: int | None = None
        self._groups = groups
        self._confirmed = 0  # the join states that the SA has granted
        self._possible = 0  # and those that it may hold, since an answer can be lost
        self._leave_attempts = 0
        self._query: Query[MCMemberRecord] | None = None

    def __str__(self) -> str:
        return f"{self.port} in group {gid_text(self.mgid)}"

    def work_soon(self) -> None:
        self.port.node.scheduler.call_later(0, self._work)

    def _work(self) -> None:
        while self._query is None:
            active = self.port.state is PortState.ACTIVE
            member = next((one for one in self.members if one.record is None and (active or not one.rejoin)), None)
            if member is not None:
                self._join(member)
            elif not self._leave_unwanted():
                if not self.members:
                    self._groups.forget(self)
                return

    def _ask(self, method: int, record: MCMemberRecord, on_done: Callable[["Query[MCMemberRecord]"], None]) -> None:
        def finish(query: "Query[MCMemberRecord]") -> None:
            self._query = None
            on_done(query)
            self.work_soon()

        record = record.replace(mgid=self.mgid, port_gid=self.port.gid)
        self._query = self._groups.client.query(method, record, port=self.port, on_done=finish, patient=True)

    def _join(self, member: Membership) -> None:
        request = member.request
        if self.record is None or request.join_state & ~self._confirmed:
            possible, self._leave_attempts = self._possible, 0
            self._possible |= request.join_state
            try:
                self._ask(Method.SET, request, lambda query: self._joined(member, possible, query))
            except Refusal as refusal:
                member.complete(None, refusal)
        elif field := mismatch(request, self.record, ignoring=("mgid", "port_gid", "join_state")):
            member.complete(None, Refusal(f"join {self}", f"the group has another {field}"))
        else:
            member.complete(self.record, None)

    def _joined(self, member: Membership, possible_before: int, query: "Query[MCMemberRecord]") -> None:
        if query.error is not None:
            if not isinstance(query.error, Timeout):
                self._possible = possible_before
            member.complete(None, query.error)
            return
        self.record = record = query.records[0]
        self._confirmed |= member.request.join_state
        self.mgid, self.pkey_index = record.mgid, find_pkey(self.port, record.pkey)
        self._groups.by_mgid.setdefault(self.mgid, self)
        member.complete(record, None)

    def _leave_unwanted(self) -> bool:
        wanted = functools.reduce(operator.or_, (member.request.join_state for member in self.members), 0)
        unwanted = self._possible & ~wanted
        if not unwanted or not any(self.mgid):
            return False
        self._confirmed &= wanted

        def left(query: "Query[MCMemberRecord]") -> None:
            self._leave_attempts += 1
            if not isinstance(query.error, Timeout) or self._leave_attempts >= _LEAVE_ATTEMPTS:
                self._possible &= ~unwanted

        try:
            self._ask(Method.DELETE, MCMemberRecord(join_state=unwanted), left)
        except Refusal:
            return False
        return True

    def reset(self, event: EventType) -> None:
        """The SA may have forgotten the port, or moved. A query that is under way is therefore asked afresh."""
        if self._query is not None:
            self._query.cancel()
            self._query = None
        self.record, self._confirmed = None, 0
        for member in [member for member in self.members if member.record is not None]:
            if member.rejoin and event is not EventType.DEVICE_FATAL:
                member.record = None
            else:
                error = Refusal(f"keep {self}", f"the port had {event}", "join again", errno=errno.ENETRESET)
                member.complete(None, error)


class Groups:
    """The groups of one port."""

    def __init__(self, client: "SAClient", port: Port) -> None:
        self.client, self.port = client, port
        self.by_mgid: dict[bytes, _PortGroup] = {}
        self._all: dict[_PortGroup, None] = {}  # with those whose MGID the SA has yet to choose

    def join(self, record: MCMemberRecord, on_change: OnChange | None, rejoin: bool) -> Membership:
        group = self.by_mgid.get(record.mgid) or _PortGroup(self, record.mgid)
        self._all[group] = None
        if any(record.mgid):
            self.by_mgid[record.mgid] = group
        request = record.replace(join_state=record.join_state or JoinState.FULL_MEMBER)
        member = Membership(group, request, on_change, rejoin)
        group.members.append(member)
        group.work_soon()
        return member

    def forget(self, group: _PortGroup) -> None:
        self._all.pop(group, None)
        if self.by_mgid.get(group.mgid) is group:
            del self.by_mgid[group.mgid]

    def observe(self, event: EventType) -> None:
        self.port.node.scheduler.call_later(0, lambda: self._react(event))

    def _react(self, event: EventType) -> None:
        for group in list(self._all):
            moved = group.record is not None and find_pkey(self.port, group.record.pkey) != group.pkey_index
            if event in (*_RESETS, EventType.DEVICE_FATAL) or (event is EventType.PKEY_CHANGE and moved):
                group.reset(event)
            group.work_soon()
