"""A cable between two ports."""

from .._engine.enums import PortState
from ..sim import Delay, Timer, check_delay
from .device import Device
from .node import Port, create_link, write_link_state


class Link:
    """A cable, made by `Fabric.add_link` or with the host that it serves.

    Attributes:
        ends: Its two ports.
        latency: The seconds that it adds to a packet's way.
    """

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
        """Whether its ports are in any state but DOWN."""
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
        """The speed that it last trained to, such as `"EDR"`."""
        return self.ends[0].speed

    def up(self, training: Delay = 0) -> None:
        """Bring the link up. After `training` seconds both ends go to INIT, and on to ACTIVE if an SM can reach them.

        On RoCE they go straight to ACTIVE.

        Raises:
            DeviceError: A device at one end has failed.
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
        """Take both ends DOWN. QPs keep their states, and fail only if their retries run out."""
        self.ends[0].node.before_use()
        self.plug(False)

    def plug(self, plugged: bool) -> None:
        """For the fabric: at once, and with no checks.

        :meta private:
        """
        if self._training is not None:
            self._training.cancel()
        port, self._training = self.ends[0], None
        write_link_state(port, plugged)
        port.node.scheduler.take_reports()
