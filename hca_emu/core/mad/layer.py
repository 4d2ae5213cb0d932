"""A host's ib_mad. It takes a port's QP0 or QP1 only when something first needs that QP."""

import contextlib
import errno
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from ..._engine import PERMISSIVE_LID, ClosedError
from ..._engine.enums import EventType, QPType
from ...device import Device, Port
from ...errors import Refusal
from ..host import KernelHost
from .agent import Agent, MadHandler, Target
from .datagram import Mad, Method, MgmtClass
from .port import MadPort
from .record import Record

R = TypeVar("R", bound=Record)


class MadLayer:
    """`host.mad`, the kernel's ib_mad. Wherever `port` is left out, it is `host.port`.

    It creates a port's QP0 or QP1 when something first needs that QP.
    """

    def __init__(self, host: KernelHost) -> None:
        self.host = host
        self.ports: dict[Port, MadPort] = {}
        # Told of each port event and fatal error on the watched devices.
        self.observers: list[Callable[[EventType, Port | Device], object]] = []
        self._closed: dict[Device, str] = {}  # with the reason

    def choose(self, port: Port | None) -> Port:
        """Return the port that a call should use, which must be one of this host's.

        :meta private:
        """
        if port is None:
            return self.host.port
        if not isinstance(port, Port):
            raise TypeError(f"port must be a Port, such as host.device.port(2), not {type(port).__name__}")
        if not isinstance(port.node, Device) or port.node.host is not self.host:
            raise Refusal(f"use {port}", f"it is not a port of {self.host}")
        return port

    def watch(self, port: Port) -> Device:
        """Have the events of a port's device passed to the observers.

        :meta private:
        """
        device = port.node
        assert isinstance(device, Device)
        if device.engine.closed:
            raise ClosedError(f"cannot use {port}: the fabric is closed")
        device.require_working(f"use {port}")
        if self._observe not in device.observers:
            device.before_use()
            device.observers.append(self._observe)
        return device

    def _observe(self, event: EventType, element: Port | Device) -> None:
        for observer in self.observers:
            observer(event, element)
        if isinstance(element, Device):
            self._close_ports(element, element.failure("send a MAD"))

    def port(self, port: Port | None = None) -> MadPort:
        """Return the layer's state for a port, which is made on first use.

        :meta private:
        """
        port = self.choose(port)
        if port not in self.ports or port.node.engine.closed:
            device = self.watch(port)
            if device in self._closed:
                raise Refusal(f"use {port}", self._closed[device], "call host.mad.open()", errno=errno.ENODEV)
            self.ports[port] = MadPort(self, device, port, from_boot=True)
        return self.ports[port]

    def prepare(self, port: Port, kind: QPType = QPType.GSI) -> None:
        """Have QP0 or QP1 ready to receive, unless the port is closed or a user has made that QP.

        :meta private:
        """
        with contextlib.suppress(Refusal):
            self.port(port).queues.open([kind])

    def open(self, device: Device | str | None = None) -> None:
        """Open QP0 and QP1 on each port of a device, as loading ib_mad does. The default is the first device.

        Raises:
            Refusal: A QP could not be created or started. The whole open is undone, and MADs then give ENODEV until
                another succeeds.
        """
        device = self.host.find_device(device)
        self._closed[device] = "ib_mad is still opening the device"
        for port in device.ports.values():
            try:
                if port not in self.ports:
                    self.ports[port] = MadPort(self, self.watch(port), port, from_boot=False)
                self.ports[port].queues.open([QPType.GSI] if port.netdev else [QPType.SMI, QPType.GSI])
            except Refusal as refusal:
                device.log.write(f"ib_mad: Couldn't open {device.name} port {port.number}")
                self._closed[device] = "ib_mad failed to open the device, and nothing retries that"
                self._close_ports(device, refusal)
                raise
        del self._closed[device]

    def close(self, device: Device | str | None = None) -> None:
        """Give back a device's QP0 and QP1, as unloading ib_mad does. The default is the first device.

        Its agents are closed. Their sends, and all MADs until the next `open`, fail with ENODEV.
        """
        device = self.host.find_device(device)
        self._closed[device] = why = f"ib_mad has closed {device}"
        self._close_ports(device, Refusal("send a MAD", why, errno=errno.ENODEV))

    def _close_ports(self, device: Device, error: OSError) -> None:
        for port in reversed(device.ports.values()):
            if port in self.ports:
                self.ports.pop(port).close(error)

    def register(
        self,
        mgmt_class: int,
        methods: Iterable[int] = (),
        handler: MadHandler | None = None,
        *,
        port: Port | None = None,
        oui: int = 0,
        rmpp: bool = True,
    ) -> Agent:
        """Make an agent, like `ib_register_mad_agent`. The caller closes it.

        Args:
            mgmt_class: Its management class.
            methods: The requests that it serves. It always gets the responses to its own.
            handler: Gets each request, and must not block. Without one, use `Agent.receive`.
            port: Its port.
            oui: The vendor's OUI, in the classes 0x30 to 0x4f.
            rmpp: If false, RMPP segments pass as they are.

        Raises:
            BusyError: Another agent serves one of the methods.
            Refusal: The class has no OUI and one was given, or ib_mad has closed the device (ENODEV).
        """
        return self.port(port).register(mgmt_class, methods, handler, oui, rmpp)

    def get(
        self,
        query: R | type[R],
        to: Target = PERMISSIVE_LID,
        *,
        path: Sequence[int] | None = None,
        modifier: int = 0,
        port: Port | None = None,
    ) -> R:
        """Get an attribute, such as `PortInfo`, and block until it comes.

        With a `path`, an SMP goes by directed route, out through each of those ports in turn. With neither a path nor a
        LID, it goes to the local port.

        Raises:
            Timeout: Four tries, a second apart, went unanswered.
            MadError: The response's status is not 0.
        """
        mad = Mad.of(Method.GET, query, modifier)
        if mad.mgmt_class == MgmtClass.SMP and (path is not None or to == PERMISSIVE_LID):
            mad = mad.along(path or ())
        response = self.port(port).client(mad.mgmt_class).request(mad, to)
        return response.read(query if isinstance(query, type) else type(query))
