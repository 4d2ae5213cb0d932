"""A switch."""

from typing import TYPE_CHECKING

from .._engine.enums import MTU
from ..core.host import KernelHost
from ..device import Device, Identity, Node, Port, load_profile
from ..device.node import embed
from ..device.profile import LANE_SPEEDS, LINK_WIDTH_CODES
from ..errors import check_range

if TYPE_CHECKING:
    from .fabric import Fabric

_CONFIG = {
    "is_switch": True,
    "max_mtu": MTU.MTU_4096,
    "pkey_table_size": 32,
    "gid_table_size": 1,
    "vendor_id": 0x02E3CA,
    "width": LINK_WIDTH_CODES[4],
    "speed": LANE_SPEEDS["EDR"][1],
}


class Switch(Node):
    """A switch, made by `Fabric.add_switch`. `ports` holds port 0 and those that have been named or cabled."""

    MAX_PORTS = 254
    is_switch = True

    def __init__(self, fabric: "Fabric", name: str, num_ports: int, identity: Identity | None = None) -> None:
        super().__init__(fabric.nodes, _CONFIG | {"num_ports": num_ports}, name, identity)
        self.name = name
        self.num_ports = num_ports
        self.ports[0] = Port(self, 0)
        self.before_use = fabric.network.catch_up
        self._fabric = fabric
        self._processor: Device | None = None
        self._first_free = 1

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"<Switch {self.name} of {self.num_ports} ports>"

    def port(self, number: int) -> Port:
        """Return a port. Port 0 is the management port, and a number above `num_ports` raises `Refusal`."""
        if number not in self.ports:
            number = check_range(f"use a port of {self}", "the port number", number, 0, self.num_ports)
            self.ports[number] = Port(self, number)
        return self.ports[number]

    def free_port(self) -> Port | None:
        """Return the first port that has no cable, or None."""
        for number in range(self._first_free, self.num_ports + 1):
            self._first_free = number
            if (port := self.port(number)).link is None:
                return port
        return None

    def management_port(self) -> Port:
        if self._processor is None:
            host = KernelHost(self._fabric, self.name)
            self._processor = Device(self._fabric.nodes, host, host.devices, "hca0", load_profile("generic"))
            self._processor.ports[1].peer = self.ports[0]
            host.devices.append(self._processor)
            embed(self, self._processor)
        return self._processor.ports[1]
