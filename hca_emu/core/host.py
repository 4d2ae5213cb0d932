"""A host with its devices, and what its kernel runs on them."""

import errno
import functools
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING

from ..device import Device, DMAMapping, Link, Port
from ..errors import Refusal, require_infiniband
from ..host import Buffer, Process
from ..host.base import BaseHost
from ..trace.callsites import is_users
from ..verbs import Call, Context

if TYPE_CHECKING:
    from .cm import ConnectionManager
    from .fabric import CoreFabric
    from .mad import MadLayer
    from .rdmacm import CMID, RdmaCM
    from .sa import SAClient


def port_table(subject: object, hosts: "Iterable[KernelHost]") -> str:
    from ..render.notebook import table

    rows = (
        (host.name, device.name, device.profile.name, port.number, port.state, port.lid)
        for host in hosts
        for device in host.devices
        for port in device.ports.values()
        if not device.engine.closed
    )
    return table(subject, rows, ("host", "device", "profile", "port", "state", "LID"))


def host_of(device: Device) -> "KernelHost":
    """`device.host` is typed as the base class, since devices lie below this package."""
    assert isinstance(device.host, KernelHost)
    return device.host


class KernelHost(BaseHost):
    """The devices of a Host, its verbs and its management stack."""

    fabric: "CoreFabric"

    @functools.cached_property
    def devices(self) -> list[Device]:
        return []

    def __repr__(self) -> str:
        return f"<Host {self.name}: {', '.join(f'{d.name} ({d.profile.name})' for d in self.devices) or 'no device'}>"

    def _repr_html_(self) -> str:
        return port_table(self, [self])

    @property
    def device(self) -> Device:
        return self.find_device(None)

    @property
    def port(self) -> Port:
        ports = self.device.ports
        return ports[1] if ports[1].link else next((port for port in ports.values() if port.link), ports[1])

    @property
    def link(self) -> Link:
        if (link := self.port.link) is None:
            raise Refusal("find a link", f"{self.port} has no cable", "call fabric.add_link", errno=errno.ENOLINK)
        return link

    # The kernel's management stack. Each part starts when it is first used.

    @functools.cached_property
    def mad(self) -> "MadLayer":
        from .mad import MadLayer

        return MadLayer(self)

    @functools.cached_property
    def sa(self) -> "SAClient":
        from .sa import SAClient

        require_infiniband(self.fabric.engine, "query the SA", "subnet administrator", "rdma_cm finds paths and groups")
        return SAClient(self)

    @functools.cached_property
    def cm(self) -> "ConnectionManager":
        from .cm import ConnectionManager

        return ConnectionManager(self)

    @functools.cached_property
    def rdma_cm(self) -> "RdmaCM":
        from .rdmacm import RdmaCM

        return RdmaCM(self)

    @property
    def rdma_cm_ids(self) -> "Iterable[CMID]":
        """The open ones. Asking does not start rdma_cm."""
        return self.rdma_cm.ids if "rdma_cm" in vars(self) else ()

    @property
    def address(self) -> str:
        """Its IP address, for rdma_cm."""
        return str(self.fabric.directory.address(self))

    def find_device(self, name: str | Device | None) -> Device:
        for device in self.devices:
            if name in (None, device, device.name):
                return device
        present = ", ".join(device.name for device in self.devices) or "no device"
        raise Refusal(f"find {name or 'a device'}", f"{self.name} has {present}", errno=errno.ENODEV)

    def open(self, device: str | Device | None = None, *, process: Process | None = None) -> Context:
        self.fabric.engine.require_open("open a device")
        owner, found = self.own_process("open a device", process), self.find_device(device)
        context = Call("open_device", owner, found).make(lambda: Context(found, owner, self.fabric.registry))
        context.is_users |= is_users(sys._getframe(1).f_code.co_filename)
        return context

    def dma_map(self, buffer: Buffer, device: str | Device | None = None) -> DMAMapping:
        """Give a writable buffer a bus address, for the DMA MR, fast registration and FMRs."""
        return self.find_device(device).dma_map(buffer)
