"""The built-in subnet manager.

Until it is started or stopped by hand, it counts as having always run: a new port is ACTIVE by the time anyone looks.
Otherwise a port that enters INIT is configured, armed and activated in three timed steps.
"""

import errno
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from .._engine import ffi, lib
from .._engine.enums import MTU, PortState
from ..device import Node, Port
from ..errors import ExhaustedError, Refusal
from ..sim import Delay, Scheduler, Timer, to_ns
from ..verbs.address import check_gid

_STEP_NS = 100_000
_GID_PREFIX = 0xFE80 << 48
_SUBNET_TIMEOUT = 18


class Path(NamedTuple):
    mtu: MTU
    rate_mbps: int
    pkeys: tuple[int, ...]
    hops: int


@dataclass
class Group:
    mlid: int
    members: list[Port] = field(default_factory=list)
    is_kept: bool = False


def _far_end(port: Port) -> Port:
    return port if port.link is None else port.link.far_end(port)


class SubnetManager:
    def __init__(self, scheduler: Scheduler, home: Port, *, running: bool) -> None:
        self.running = running
        self._scheduler = scheduler
        self._engine = scheduler.engine
        self._unmentioned = running
        self._has_acted = False
        self._lids: dict[Port, int] = {}
        self._unseen: list[Port] = []
        self._timers: dict[Port | None, Timer] = {}  # a port's next step, or the SM's own start
        self._home = home
        self.groups: dict[bytes, Group] = {}
        self.multicast_lids = 1024
        self.on_start: list[Callable[[], object]] = []
        self.on_stop: list[Callable[[], object]] = []

    def __repr__(self) -> str:
        return f"<SubnetManager: {'running' if self.running else 'starting' if self.on_its_way else 'stopped'}>"

    @property
    def on_its_way(self) -> bool:
        """Whether a port in INIT will become ACTIVE if left alone."""
        return self.running or None in self._timers

    def start(self, after: Delay = 0) -> None:
        """Start in `after` seconds. Until then, ports that no SM has configured stay in INIT with LID 0."""
        delay_ns = to_ns(self._scheduler.pick(after, "the SM's start"))
        if self.running and self._has_acted:
            if not delay_ns:
                return
            fix = "call start(after=...) before opening a device, or make the fabric with sm=False"
            raise Refusal("start the SM later", "it has already brought ports up", fix, errno=errno.EALREADY)
        self.stop()
        self._schedule(None, delay_ns, self._sweep)

    def stop(self) -> None:
        """Ports that are ACTIVE stay so. Others stay as they are."""
        for hook in self.on_stop if self.running else ():
            hook()
        self.running = self._unmentioned = False
        self._unseen.clear()
        for timer in self._timers.values():
            timer.cancel()
        self._timers.clear()

    @property
    def port(self) -> Port:
        self.catch_up()
        return self._home.node.management_port()

    def ports(self) -> list[Port]:
        self.catch_up()
        return [port for port in self._lids if port.raw_info.state != PortState.DOWN]

    def nodes(self) -> list[Node]:
        return list(dict.fromkeys(port.node for port in self.ports()))

    def port_by_lid(self, lid: int) -> Port | None:
        return next((port for port in self.ports() if port.lid == lid), None)

    def port_by_guid(self, guid: int) -> Port | None:
        return next((port for port in self.ports() if port.guid == guid), None)

    def path(self, source: Port, destination: Port) -> Path | None:
        ends = source.raw_info, destination.raw_info
        if any(end.state != PortState.ACTIVE for end in ends):
            return None
        theirs = [key for key in destination.pkeys if key & 0x7FFF]
        shared = tuple(a for a in source.pkeys if any(not (a ^ b) & 0x7FFF and (a | b) & 0x8000 for b in theirs))
        return Path(MTU(min(end.active_mtu for end in ends)), min(end.rate_mbps or 8000 for end in ends), shared, 2)

    def create_group(self, mgid: bytes) -> int:
        group = self._group(mgid)
        group.is_kept = True
        return group.mlid

    def delete_group(self, mgid: bytes) -> None:
        group = self.groups.pop(mgid)
        for port in group.members:
            self._forward(group.mlid, port, False)

    def _group(self, mgid: bytes) -> Group:
        if mgid not in self.groups:
            taken = {group.mlid for group in self.groups.values()}
            if len(taken) >= self.multicast_lids:
                why = f"all {len(taken)} multicast LIDs are in use"
                raise ExhaustedError("join a multicast group", why, "leave some groups")
            self.groups[mgid] = Group(next(m for m in range(lib.HCA_FIRST_MULTICAST_LID, 0xFFFF) if m not in taken))
        return self.groups[mgid]

    def join(self, port: Port, mgid: bytes) -> int:
        """Have the switch forward a multicast group to the port. Returns the group's MLID."""
        what = "join a multicast group"
        if port not in self._lids:
            raise Refusal(what, f"{port} is not an HCA port of this fabric")
        if check_gid(what, "mgid", mgid)[0] != 0xFF:
            raise Refusal(what, f"the GID {mgid.hex()} is not a multicast GID", "use one that begins with 0xff")
        if port.state is not PortState.ACTIVE or not self.running:
            why = f"{port} is {port.state}" if self.running else "no SM is running"
            raise Refusal(what, why, "start the SM, and wait for PORT_ACTIVE", errno=errno.ENETDOWN)
        group = self._group(mgid)
        self._forward(group.mlid, port, True)
        group.members.append(port)
        return group.mlid

    def leave(self, port: Port, mgid: bytes) -> None:
        """Undo one join."""
        group = self.groups.get(mgid)
        if group is None or port not in group.members:
            raise Refusal("leave a multicast group", f"{port} has not joined it")
        group.members.remove(port)
        self._forward(group.mlid, port, port in group.members)
        if not group.members and not group.is_kept:
            del self.groups[mgid]

    def _forward(self, mlid: int, port: Port, member: bool) -> None:
        switch_port = _far_end(port)
        lib.hca_switch_set_multicast(self._engine.actor, switch_port.node.ref, mlid, switch_port.number, member)

    # What the fabric tells it

    def adopt(self, port: Port) -> None:
        """Manage an HCA port that was just cabled."""
        self._lids[port] = len(self._lids) + 1
        if self._unmentioned:
            if not self._unseen:
                self._schedule(None, 0, self.catch_up)
            self._unseen.append(port)

    def catch_up(self) -> None:
        """Bring new ports up at once, if nobody has mentioned the SM."""
        if not self._unseen:
            return
        ports, self._unseen = self._unseen, []
        self._cancel(None)
        for port in ports:
            if port.raw_info.state == PortState.INIT:
                self._configure(port)
                self._set_state(port, PortState.ARMED)
                self._set_state(port, PortState.ACTIVE)
        self._scheduler.take_notices()

    def port_entered_init(self, port: Port) -> None:
        if self.running and port in self._lids and port.raw_info.state == PortState.INIT and port not in self._unseen:
            self._schedule(port, _STEP_NS, lambda: self._step(port, PortState.INIT))

    # Its work

    def _cancel(self, key: Port | None) -> None:
        if key in self._timers:
            self._timers.pop(key).cancel()

    def _schedule(self, key: Port | None, delay_ns: int, work: Callable[[], None]) -> None:
        def fire() -> None:
            del self._timers[key]
            work()

        self._cancel(key)
        self._timers[key] = self._scheduler.call_at(self._scheduler.now_ns + delay_ns, fire)

    def _sweep(self) -> None:
        self.running = True
        for mgid in list(self.groups):
            self.delete_group(mgid)
        for port in list(self._lids):
            self._step(port, PortState.INIT)
        for hook in self.on_start:
            hook()

    def _step(self, port: Port, stage: PortState) -> None:
        state = port.raw_info.state
        if state == PortState.DOWN:
            return
        if stage is PortState.INIT:
            self._configure(port)
        else:
            self._set_state(port, stage)
        if stage is not PortState.ACTIVE and state != PortState.ACTIVE:
            self._schedule(port, _STEP_NS, lambda: self._step(port, PortState(stage + 1)))

    def _configure(self, port: Port) -> None:
        actor, lid, switch_port = self._engine.actor, self._lids[port], _far_end(port)
        self._has_acted = True
        if self._home not in self._lids:
            self._lids[self._home] = len(self._lids) + 1
            self._configure(self._home)
        sm_lid = self._lids[self._home]
        fields = {"gid_prefix": _GID_PREFIX, "lid": lid, "sm_lid": sm_lid, "subnet_timeout": _SUBNET_TIMEOUT}
        lib.hca_port_configure(actor, port.node.ref, port.number, ffi.new("struct hca_port_settings *", fields), True)
        lib.hca_switch_set_routes(actor, switch_port.node.ref, lid, [switch_port.number], 1)
        lib.hca_switch_set_top_lid(actor, switch_port.node.ref, len(self._lids))

    def _set_state(self, port: Port, state: PortState) -> None:
        for end in (_far_end(port), port):
            lib.hca_port_set_state(self._engine.actor, end.node.ref, end.number, state)
