"""Multicast LIDs, and the switches' multicast tables. Every group uses its members' branches of one spanning tree."""

from collections.abc import Iterable

from .._engine import FIRST_MULTICAST_LID, PERMISSIVE_LID
from ..device import Port
from ..device.node import write_multicast
from ..errors import ExhaustedError
from .routing import Routing


class MulticastTree:
    def __init__(self, mlid: int) -> None:
        self.mlid = mlid
        self.members: dict[Port, int] = {}  # how often each has joined
        self.is_kept = False  # even with no members
        self.branches: dict[Port, list[Port]] = {}


class Multicast:
    def __init__(self, routing: Routing) -> None:
        self.groups: dict[bytes, MulticastTree] = {}
        self._routing = routing
        self._uses: dict[tuple[int, Port], int] = {}  # how many branches of an MLID take a switch port
        self._unwritten: set[tuple[int, Port]] = set()  # changes to switches that were unreachable

    def find_or_create(self, mgid: bytes, limit: int) -> MulticastTree:
        if mgid not in self.groups:
            taken = {group.mlid for group in self.groups.values()}
            mlids = range(FIRST_MULTICAST_LID, PERMISSIVE_LID)[:limit]
            if len(taken) >= len(mlids):
                why = f"all {len(taken)} multicast LIDs are in use"
                raise ExhaustedError("join a multicast group", why, "leave some groups")
            self.groups[mgid] = MulticastTree(next(mlid for mlid in mlids if mlid not in taken))
        return self.groups[mgid]

    def join(self, group: MulticastTree, port: Port) -> None:
        if port not in group.members:
            self._add_branch(group, port)
        group.members[port] = group.members.get(port, 0) + 1

    def leave(self, mgid: bytes, port: Port) -> None:
        members = self.groups[mgid].members
        members[port] -= 1
        if not members[port]:
            self._remove_member(mgid, port)

    def drop_port(self, port: Port) -> None:
        for mgid in [mgid for mgid, group in self.groups.items() if port in group.members]:
            self._remove_member(mgid, port)

    def delete(self, mgid: bytes) -> None:
        group = self.groups.pop(mgid)
        for branch in group.branches.values():
            self._count(group.mlid, branch, -1)

    def follow_tree(self) -> None:
        """The spanning tree may have changed. The old branches go first, so that the tables never hold a loop."""
        unwritten, self._unwritten = self._unwritten, set()
        for mlid, port in unwritten:
            self._write(mlid, port)
        for group in self.groups.values():
            moved = [port for port, branch in group.branches.items() if branch != self._routing.branch(port)]
            for port in moved:
                self._count(group.mlid, group.branches[port], -1)
            for port in moved:
                self._add_branch(group, port)

    def _add_branch(self, group: MulticastTree, port: Port) -> None:
        group.branches[port] = branch = self._routing.branch(port)
        self._count(group.mlid, branch, 1)

    def _remove_member(self, mgid: bytes, port: Port) -> None:
        group = self.groups[mgid]
        del group.members[port]
        self._count(group.mlid, group.branches.pop(port), -1)
        if not group.members and not group.is_kept:
            del self.groups[mgid]

    def _count(self, mlid: int, ports: Iterable[Port], change: int) -> None:
        for port in ports:
            before = self._uses.pop((mlid, port), 0)
            if before + change:
                self._uses[mlid, port] = before + change
            if not (before and before + change):
                self._write(mlid, port)

    def _write(self, mlid: int, port: Port) -> None:
        if port.node in self._routing.uplinks:
            write_multicast(port, mlid, (mlid, port) in self._uses)
        else:
            self._unwritten.add((mlid, port))
