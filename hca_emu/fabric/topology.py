"""Switches and cables."""

from typing import TYPE_CHECKING

from .._engine import ffi, lib
from .._engine.enums import MTU, PortState
from ..device import Device, Node, Port, load_profile

if TYPE_CHECKING:
    from .fabric import Fabric


class Switch(Node):
    MAX_PORTS = 254
    is_switch = True

    def __init__(self, fabric: "Fabric", name: str) -> None:
        config = {"is_switch": True, "num_ports": self.MAX_PORTS, "max_mtu": MTU.MTU_4096}
        super().__init__(
            fabric.scheduler, config | {"pkey_table_size": 1, "gid_table_size": 1, "width": 2, "speed": 32}
        )
        self.name = name
        self.ports[0] = Port(self, 0)
        self._fabric = fabric
        self._processor: Device | None = None

    def management_port(self) -> Port:
        from .host import Host

        if self._processor is None:
            host = Host(self._fabric, self.name)
            self._processor = Device(self.scheduler, host, "hca0", load_profile("generic"))
            host.devices.append(self._processor)
            lib.hca_switch_embed(self.engine.actor, self.ref, self._processor.ref)
        return self._processor.ports[1]

    def __str__(self) -> str:
        return self.name

    @property
    def free_ports(self) -> int:
        return self.MAX_PORTS + 1 - len(self.ports)

    def take_port(self) -> Port:
        port = Port(self, len(self.ports))
        self.ports[port.number] = port
        return port


class Link:
    """A cable. It is down until up()."""

    def __init__(self, one: Port, other: Port, codes: tuple[int, int]) -> None:
        self.ends = (one, other)
        cable = ffi.new("struct hca_cable *", codes)
        lib.hca_link_create(one.node.engine.actor, one.node.ref, one.number, other.node.ref, other.number, cable)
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
