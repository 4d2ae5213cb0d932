"""The built-in subnet manager: when it runs, what an operator can tell it, and what it knows.

Until it is started or stopped by hand, it counts as having always run: a new port is ACTIVE by the time anyone looks.
"""

import errno
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeAlias

from .._engine.enums import MTU, PortState
from ..core.host import KernelHost
from ..device import Node, Port
from ..device.node import follow_route
from ..errors import ExhaustedError, Refusal, check_range, check_type
from ..sim import Delay, Scheduler, Timer, to_ns
from ..trace import Trace
from ..verbs.address import check_gid
from .lids import MAX_LMC, UNICAST_LIDS
from .partitions import DEFAULT_PARTITION, FULL_MEMBER, pkey_table, usable_pkeys
from .sm_sweep import SubnetState

PortLike: TypeAlias = Port | Node | KernelHost

_STEP_NS = 100_000


class Path(NamedTuple):
    mtu: MTU
    rate_mbps: int
    pkeys: tuple[int, ...]  # those of the source's that the destination lets in
    hops: int  # links
    latency: float  # of the links


def ports_at(target: PortLike) -> list[Port]:
    if isinstance(target, Port):
        return [target]
    if not isinstance(target, Node) and not hasattr(target, "devices"):
        raise TypeError(f"expected a port, a device, a host or a switch, not {type(target).__name__}")
    return [port for node in ([target] if isinstance(target, Node) else target.devices) for port in node.ports.values()]


def _end_port(port: Port) -> Port:
    """A switch's processor acts on the fabric as that switch's port 0."""
    return port.peer if port.peer is not None and not port.peer.number else port


class SubnetManager:
    """`fabric.sm`, the built-in subnet manager.

    A running SM applies a change before the call returns, and a stopped one when it starts. A host, device or switch
    may stand for its ports, and one that has no cable raises `Refusal`. Some profiles do not raise SM_CHANGE.

    Attributes:
        running: Whether it is running.
        state: "running", "starting" or "stopped".
        multicast_lids: How many multicast groups there can be.
        on_start: Functions that are called when it has started.
        on_stop: Functions that are called when it stops.
    """

    def __init__(self, scheduler: Scheduler, trace: Trace, *, running: bool) -> None:
        self._trace = trace
        self.running = running
        self.multicast_lids = 1024
        self.on_start: list[Callable[[], object]] = []
        self.on_stop: list[Callable[[], object]] = []
        self._scheduler = scheduler
        self._subnet = SubnetState(scheduler.engine)
        self._multicast = self._subnet.multicast
        self.groups = self._multicast.groups
        self._by_guid: dict[int, Port] = {}
        self._implicit = running  # until it is started or stopped by hand
        self._has_new_cables = False  # which the implicit SM has yet to bring up
        self._timer: Timer | None = None  # its next step, or its start
        self.state = "running"
        if not running:
            self._enter("stopped")

    def __repr__(self) -> str:
        return f"<SubnetManager: {self.state}>"

    @property
    def on_its_way(self) -> bool:
        """Whether it is running, or is due to start.

        :meta private:
        """
        return self.state != "stopped"

    @property
    def busy(self) -> bool:
        """Whether it is running, and has yet to finish with a change."""
        return self.running and self._timer is not None

    # Starting and stopping

    def start(self, after: Delay = 0, *, port: "PortLike | None" = None) -> None:
        """Start in `after` seconds, on `port` or where it last ran.

        Until then, new ports stay in INIT with LID 0. It brings ports up, and keeps the LIDs that another SM gave them.
        They get CLIENT_REREGISTER, LID_CHANGE and PORT_ACTIVE.

        Raises:
            Refusal: A delay is given, and it has already brought ports up (EALREADY).
        """
        delay_ns = self._delay_ns(after)
        if delay_ns and self.running and self._subnet.known:
            fix = (
                "call restart(after=...), or start(after=...) before opening a device, or make the fabric with sm=False"
            )
            raise Refusal("start the SM later", "it has already brought ports up", fix, errno=errno.EALREADY)
        if not self.running or delay_ns or port is not None:
            self._start(delay_ns, port)

    def stop(self) -> None:
        """Stop. Ports, routes and multicast forwarding stay as they are, and the SA falls silent."""
        for hook in self.on_stop if self.running else ():
            hook()
        self._subnet.forget()
        self.running = self._implicit = self._has_new_cables = False
        self._cancel()
        self._enter("stopped")

    def restart(self, after: Delay = 0, *, port: "PortLike | None" = None, reassign_lids: bool = False) -> None:
        """Stop now, and start again in `after` seconds, on `port` or where it last ran.

        It forgets every multicast group. Ports get CLIENT_REREGISTER, and SM_CHANGE if it has moved. With
        `reassign_lids`, each gets another LID.
        """
        self.catch_up()
        self._start(self._delay_ns(after), port)
        if reassign_lids:
            self.reassign_lids()

    def _delay_ns(self, after: Delay) -> int:
        return to_ns(self._scheduler.pick(after, "the SM's start"))

    def _start(self, delay_ns: int, port: "PortLike | None") -> None:
        sm_port = self._subnet.sm_port if port is None else self._ends("start the SM", [port])[0]
        self.stop()
        self._subnet.sm_port = sm_port
        self._timer = self._scheduler.call_at(self._scheduler.now_ns + delay_ns, self._begin)
        self._enter("starting")

    def _enter(self, state: str) -> None:
        old, self.state = self.state, state
        if old != state and (recorder := self._trace.recorder):
            recorder.sm_state(old, state)

    def _begin(self) -> None:
        self.running, self._timer = True, None
        self._enter("running")
        for mgid in list(self.groups):
            self.delete_group(mgid)
        self._apply(())
        for hook in self.on_start:
            hook()

    # Changes

    def set_lid(self, port: PortLike, lid: int, lmc: int = 0) -> None:
        """Give a port, or the first of a host or device, the `2**lmc` LIDs from `lid` on.

        The port gets LID_CHANGE, and connections to its old LIDs fail. If it is the SM's own, ports get SM_CHANGE.

        Raises:
            Refusal: A LID is out of range or belongs to another port, or `lid` is not a multiple of `2**lmc`.
            ExhaustedError: Too few LIDs would be left for the other ports (ENOSPC).
        """
        what, lids = "set a LID", self._subnet.lids
        end = self._ends(what, [port])[0]
        lid, lmc = check_range(what, "lid", lid, 1, UNICAST_LIDS), check_range(what, "lmc", lmc, 0, MAX_LMC)
        self.catch_up()
        if why := lids.conflict(end, lid, lmc):
            raise Refusal(f"give LID {lid} to {end}", why)
        self.require_lids(what, (1 << lmc) - (1 << lids.of.get(end, (0, 0))[1]))
        lids.give(end, lid, lmc)
        self._apply(self._subnet.ends if end is self._subnet.sm_port else [end])

    def reassign_lids(self) -> None:
        """Give every port a new LID. Ports get LID_CHANGE and SM_CHANGE, and connections to the old LIDs fail."""
        self.catch_up()
        for port in list(self._subnet.lids.of):
            self._subnet.lids.renew(port)
        self._apply(self._subnet.ends)

    def set_prefix(self, prefix: int) -> None:
        """Change the subnet prefix, which is the upper half of every GID. Ports get GID_CHANGE.

        Raises:
            Refusal: It does not fit into 64 bits.
        """
        self.catch_up()
        self._subnet.prefix = check_range("set the subnet prefix", "prefix", prefix, 0, 2**64 - 1)
        self._apply(self._subnet.ends)

    def set_partition(self, pkey: int, *, full: Iterable[PortLike] = (), limited: Iterable[PortLike] = ()) -> None:
        """Replace the members of a partition. Keys keep their indexes, and changed ports get PKEY_CHANGE.

        Ports that are left out of the default partition, 0x7fff, stay limited members of it, so that they can still
        reach the SA.

        Raises:
            Refusal: `pkey` is not a valid P_Key.
            ExhaustedError: A member's P_Key table is full (ENOSPC). Nothing is changed.
        """
        what, subnet = "set a partition", self._subnet
        number = check_range(what, "pkey", pkey, 1, 0xFFFF) & ~FULL_MEMBER
        if not number:
            raise Refusal(what, "0x8000 is not a valid P_Key", "use one between 1 and 0x7fff")
        members = dict.fromkeys(self._ends(what, limited), False) | dict.fromkeys(self._ends(what, full), True)
        self.catch_up()
        partitions = subnet.partitions | {number: members}
        for port in members:
            if len(pkey_table(port, partitions, is_sm=False)) > (size := port.node.pkey_table_size):
                why = f"the {size} slots in the P_Key table of {port} are taken"
                raise ExhaustedError(what, why, "remove a partition, or raise max_pkeys", errno=errno.ENOSPC)
        concerned = subnet.ends if number not in subnet.partitions else [*subnet.partitions[number], *members]
        subnet.partitions = partitions
        self._apply(concerned)

    def remove_partition(self, pkey: int) -> None:
        """Empty a partition's slot in each P_Key table. Other keys keep their indexes, and members get PKEY_CHANGE.

        Raises:
            Refusal: It is the default partition.
        """
        if pkey in (DEFAULT_PARTITION, DEFAULT_PARTITION | FULL_MEMBER):
            raise Refusal("remove a partition", "every port needs the default one to reach the SA")
        self.set_partition(pkey)

    def reregister(self, *ports: PortLike) -> None:
        """Raise CLIENT_REREGISTER on these ports, or on all if none is named. The SA keeps what it has.

        Raises:
            Refusal: The SM is not running (ENETDOWN).
        """
        what, known = "ask clients to re-register", self._subnet.known
        ends = self._ends(what, ports)
        self._require_running(what)
        for port in ends or known:
            if port in known:
                self._subnet.reregister(port)
        self._scheduler.take_reports()

    # What it knows

    @property
    def port(self) -> Port:
        """The port on which it and the SA run. On a switch, that is a port of the switch's own processor.

        By default it runs on the first switch that was cabled, or with no switch on the first port.

        Raises:
            Refusal: The fabric has no link yet (ENODEV).
        """
        self.catch_up()
        if (sm_port := self._subnet.find_sm_port()) is None:
            raise Refusal("find the SM's port", "the fabric has no link yet", "add a host", errno=errno.ENODEV)
        return sm_port.node.management_port() if sm_port.node.is_switch else sm_port

    def ports(self) -> list[Port]:
        """Return the HCA ports that it can reach, and port 0 of each switch that it can reach."""
        self.catch_up()
        return list(self._subnet.known)

    def port_by_lid(self, lid: int) -> Port | None:
        """Return the reachable port that has this LID, or None."""
        self.catch_up()
        return self._if_known(self._subnet.lids.owners.get(lid))

    def port_by_guid(self, guid: int) -> Port | None:
        """Return the reachable port that has this GUID, or None."""
        self.catch_up()
        if len(self._by_guid) != len(self._subnet.ends):
            self._by_guid = {port.guid: port for port in self._subnet.ends}
        return self._if_known(self._by_guid.get(guid))

    def _if_known(self, port: Port | None) -> Port | None:
        return port if port in self._subnet.known else None

    def path(self, source: Port, destination: Port) -> Path | None:
        """Follow the forwarding tables as they are now from one port to another.

        Returns:
            The path's `mtu`, `rate_mbps`, usable `pkeys`, `hops` in links and `latency` in seconds. It is None if there
            is no route, or if either port is not ACTIVE.
        """
        check_type("find a path", "source", source, Port)
        check_type("find a path", "destination", destination, Port)
        if source.state is not PortState.ACTIVE or destination.state is not PortState.ACTIVE:
            return None
        if (route := follow_route(source, destination.lid)) is None:
            return None
        mtu, rate_mbps, hops, latency_ns = route
        pkeys = usable_pkeys(source.pkeys, destination.pkeys)
        return Path(MTU(mtu), rate_mbps, pkeys, hops, latency_ns / 1e9)

    # Multicast

    def create_group(self, mgid: bytes) -> int:
        """Make a multicast group that lasts without members, and return its MLID.

        Raises:
            ExhaustedError: All of `multicast_lids` are in use.
        """
        group = self._multicast.find_or_create(mgid, self.multicast_lids)
        group.is_kept = True
        return group.mlid

    def delete_group(self, mgid: bytes) -> None:
        """Delete a multicast group, and stop forwarding it.

        Raises:
            KeyError: There is no such group.
        """
        self._multicast.delete(mgid)

    def join(self, port: Port, mgid: bytes) -> int:
        """Have the switches forward a multicast group to a port, without the SA, and return its MLID.

        The membership ends when the port goes down.

        Raises:
            Refusal: `mgid` is not a multicast GID, the SM is not running or the port is not ACTIVE (ENETDOWN), or the
                SM cannot reach the port (ENETUNREACH).
            ExhaustedError: All of `multicast_lids` are in use.
        """
        what = "join a multicast group"
        port = self._ends(what, [port])[0]
        if check_gid(what, "mgid", mgid)[0] != 0xFF:
            raise Refusal(what, f"the GID {mgid.hex()} is not a multicast GID", "use one that begins with 0xff")
        self._require_running(what)
        if port.state is not PortState.ACTIVE:
            raise Refusal(what, f"{port} is {port.state}", "wait for PORT_ACTIVE", errno=errno.ENETDOWN)
        if port not in self._subnet.known:
            raise Refusal(what, f"the SM cannot reach {port}", errno=errno.ENETUNREACH)
        group = self._multicast.find_or_create(mgid, self.multicast_lids)
        self._multicast.join(group, port)
        return group.mlid

    def leave(self, port: Port, mgid: bytes) -> None:
        """Undo one `join`.

        Raises:
            Refusal: The port has not joined the group, or has been down since.
        """
        if mgid not in self.groups or _end_port(port) not in self.groups[mgid].members:
            raise Refusal("leave a multicast group", f"{port} has not joined it, or has been down since")
        self._multicast.leave(mgid, _end_port(port))

    # What the fabric tells it

    def require_lids(self, what: str, count: int) -> None:
        """Refuse unless `count` LIDs are free.

        :meta private:
        """
        free = UNICAST_LIDS - len(self._subnet.ends) - self._subnet.lids.extra
        if count > free:
            why = f"that takes {count} of a subnet's {UNICAST_LIDS} LIDs, and {free} are left"
            raise ExhaustedError(what, why, errno=errno.ENOSPC)

    def adopt(self, one: Port, other: Port) -> None:
        """Manage the two ends of a new cable.

        :meta private:
        """
        self._subnet.adopt(one, other)
        self._subnet.adopt(other, one)
        if self._implicit and not self._has_new_cables:
            self._cancel()
            self._has_new_cables = True
            self._timer = self._scheduler.call_at(self._scheduler.now_ns, self.catch_up)

    def suggest_lid(self, port: Port, lid: int, lmc: int) -> None:
        """Give a port the LIDs that a topology file names, if they are free.

        :meta private:
        """
        if port in self._subnet.ends:
            self._subnet.lids.offer(port, lid, lmc)

    def catch_up(self) -> None:
        """Bring new ports up at once, unless the SM has been started or stopped by hand.

        :meta private:
        """
        if self._has_new_cables:
            self._has_new_cables = False
            self._cancel()
            while self._subnet.has_work:
                self._subnet.step()
            self._scheduler.take_reports()

    def link_changed(self, port: Port) -> None:
        """Note that a port went to DOWN or INIT, though it may have moved on since.

        :meta private:
        """
        if self.running and port not in self._subnet.changed and port.raw_info.state <= PortState.INIT:
            self._subnet.changed[port] = None
            self._plan_step()

    # Its own workings

    def _ends(self, what: str, targets: Iterable[PortLike]) -> list[Port]:
        ends = []
        for target in targets:
            if not (found := [port for port in map(_end_port, ports_at(target)) if port in self._subnet.ends]):
                raise Refusal(what, f"{target} has no cable in this fabric, or is a switch's port other than 0")
            ends += found
        return ends

    def _require_running(self, what: str) -> None:
        self.catch_up()
        if not self.running:
            raise Refusal(what, "no SM is running", "start the SM, and wait for PORT_ACTIVE", errno=errno.ENETDOWN)

    def _apply(self, ports: Iterable[Port]) -> None:
        if self.running:
            self._subnet.sweep(ports)
            self._plan_step()
            self._scheduler.take_reports()

    def _plan_step(self) -> None:
        if self._timer is None and self._subnet.has_work:
            self._timer = self._scheduler.call_at(self._scheduler.now_ns + _STEP_NS, self._step)

    def _step(self) -> None:
        self._timer = None
        self._subnet.step()
        self._plan_step()

    def _cancel(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
