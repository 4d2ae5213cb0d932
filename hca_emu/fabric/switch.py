"""Switches and cables."""

from typing import TYPE_CHECKING

from .._engine.enums import MTU, PortState
from ..device import Device, Identity, Node, Port, load_profile
from ..device.node import create_link, embed, write_link_state
from ..device.profile import LANE_SPEEDS, LINK_WIDTH_CODES
from ..errors import check_range
from ..sim import Delay, Timer, check_delay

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
    """Made by Fabric.add_switch. `ports` holds port 0 and those that have been named or cabled."""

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
        if number not in self.ports:
            number = check_range(f"use a port of {self}", "the port number", number, 0, self.num_ports)
            self.ports[number] = Port(self, number)
        return self.ports[number]

    def free_port(self) -> Port | None:
        for number in range(self._first_free, self.num_ports + 1):
            self._first_free = number
            if (port := self.port(number)).link is None:
                return port
        return None

    def management_port(self) -> Port:
        from .host import Host

        if self._processor is None:
            host = Host(self._fabric, self.name)
            self._processor = Device(self._fabric.nodes, host, "hca0", load_profile("generic"))
            self._processor.ports[1].peer = self.ports[0]
            host.devices.append(self._processor)
            embed(self, self._processor)
        return self._processor.ports[1]


class Link:
    """A cable. Made by Fabric.add_link, or with the host that it serves."""

    __slots__ = ("_training", "ends", "latency")

    def __init__(self, one: Port, other: Port, width: int, speed: str, latency_ns: int) -> None:
        self.ends = (one, other)
        self.latency = latency_ns / 1e9
        self._training: Timer | None = None
        create_link(one, other, width, speed, latency_ns)
        one.link = other.link = self
        one.peer, other.peer = other, one

    def __repr__(self) -> str:
        return f"<Link from {self.ends[0]} to {self.ends[1]}>"

    @property
    def is_up(self) -> bool:
        return bool(self.ends[0].raw_info.state != PortState.DOWN)

    @property
    def is_dead(self) -> bool:
        """Whether a device at one of its ends has failed."""
        return any(isinstance(end.node, Device) and end.node.failed for end in self.ends)

    @property
    def width(self) -> int:
        """The lanes that it last trained to."""
        return self.ends[0].width

    @property
    def speed(self) -> str:
        return self.ends[0].speed

    def up(self, training: Delay = 0) -> None:
        """After `training` seconds both ends go to INIT, and from there to ACTIVE if an SM can reach them.

        On RoCE they go straight to ACTIVE.
        """
        for end in self.ends:
            if isinstance(end.node, Device) and end.node.failed:
                raise end.node.failure(f"bring up {end}")
        scheduler = self.ends[0].node.scheduler
        seconds = scheduler.pick(check_delay(training), f"the training of the link at {self.ends[0]}")
        if not seconds:
            self.plug(True)
        elif self._training is None:
            self._training = scheduler.call_later(seconds, lambda: self.plug(not self.is_dead))

    def down(self) -> None:
        """Both ends go DOWN. QPs keep their states, and fail only if their retries run out."""
        self.ends[0].node.before_use()
        self.plug(False)

    def plug(self, plugged: bool) -> None:
        """For the fabric: at once, and with no checks."""
        if self._training is not None:
            self._training.cancel()
        port, self._training = self.ends[0], None
        write_link_state(port, plugged)
        port.node.scheduler.take_notices()
