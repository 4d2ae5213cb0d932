"""Switches and cables."""

from .._engine import lib
from .._engine.enums import MTU, PortState
from ..device import Device, Node, Port
from ..sim import Scheduler


class Switch(Node):
    MAX_PORTS = 254

    def __init__(self, scheduler: Scheduler, name: str) -> None:
        config = {"is_switch": True, "num_ports": self.MAX_PORTS, "max_mtu": MTU.MTU_4096}
        super().__init__(scheduler, config | {"pkey_table_size": 1, "gid_table_size": 1})
        self.name = name

    def __str__(self) -> str:
        return self.name

    @property
    def free_ports(self) -> int:
        return self.MAX_PORTS - len(self.ports)

    def take_port(self) -> Port:
        port = Port(self, len(self.ports) + 1)
        self.ports[port.number] = port
        return port


class Link:
    """A cable. It is down until up()."""

    def __init__(self, one: Port, other: Port, rate_mbps: int) -> None:
        self.ends = (one, other)
        lib.hca_link_create(one.node.engine.actor, one.node.ref, one.number, other.node.ref, other.number, rate_mbps)
        one.link = other.link = self

    def __repr__(self) -> str:
        return f"<Link from {self.ends[0]} to {self.ends[1]}>"

    @property
    def is_up(self) -> bool:
        return bool(self.ends[0].raw_info.state != PortState.DOWN)

    def far_end(self, port: Port) -> Port:
        return self.ends[port is self.ends[0]]

    def up(self) -> None:
        """Both ends go to INIT, and from there to ACTIVE if an SM is running."""
        for end in self.ends:
            if isinstance(end.node, Device):
                end.node.require_working(f"bring up {end}")
        self._set(True)

    def down(self) -> None:
        """Both ends go DOWN. QPs keep their states, and fail only if their retries run out."""
        self.ends[0].node.before_use()
        self._set(False)

    def _set(self, up: bool) -> None:
        port = self.ends[0]
        if up != self.is_up:
            lib.hca_link_set(port.node.engine.actor, port.node.ref, port.number, up)
            port.node.scheduler.take_notices()
