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
        """Its devices, in the order in which they were added."""
        return []

    def __repr__(self) -> str:
        return f"<Host {self.name}: {', '.join(f'{d.name} ({d.profile.name})' for d in self.devices) or 'no device'}>"

    def _repr_html_(self) -> str:
        return port_table(self, [self])

    @property
    def device(self) -> Device:
        """Its first device.

        Raises:
            Refusal: It has none (ENODEV).
        """
        return self.find_device(None)

    @property
    def port(self) -> Port:
        """The first cabled port of its first device, or port 1 if none is cabled.

        Raises:
            Refusal: It has no device (ENODEV).
        """
        ports = self.device.ports
        return ports[1] if ports[1].link else next((port for port in ports.values() if port.link), ports[1])

    @property
    def link(self) -> Link:
        """The cable of `port`.

        Raises:
            Refusal: That port has none (ENOLINK).
        """
        if (link := self.port.link) is None:
            raise Refusal("find a link", f"{self.port} has no cable", "call fabric.add_link", errno=errno.ENOLINK)
        return link

    # The kernel's management stack. Each part starts when it is first used.

    @functools.cached_property
    def mad(self) -> "MadLayer":
        """Its MAD layer, the kernel's ib_mad."""
        from .mad import MadLayer

        return MadLayer(self)

    @functools.cached_property
    def sa(self) -> "SAClient":
        """Its SA client, the kernel's ib_sa.

        Raises:
            UnsupportedError: The fabric is RoCE, which has no SA.
        """
        from .sa import SAClient

        require_infiniband(self.fabric.engine, "query the SA", "subnet administrator", "rdma_cm finds paths and groups")
        return SAClient(self)

    @functools.cached_property
    def cm(self) -> "ConnectionManager":
        """Its InfiniBand communication manager, the kernel's ib_cm."""
        from .cm import ConnectionManager

        return ConnectionManager(self)

    @functools.cached_property
    def rdma_cm(self) -> "RdmaCM":
        """Its rdma_cm, which connects by IP address and port."""
        from .rdmacm import RdmaCM

        return RdmaCM(self)

    @property
    def rdma_cm_ids(self) -> "Iterable[CMID]":
        """The open ids. Reading this does not start rdma_cm.

        :meta private:
        """
        return self.rdma_cm.ids if "rdma_cm" in vars(self) else ()

    @property
    def address(self) -> str:
        """Its IPv4 address, for rdma_cm.

        Host n has `127.0.10.(n+1)`, its second port `127.1.10.(n+1)`, and so on. On RoCE it is the first IPv4 address
        that the port has now.
        """
        return str(self.fabric.directory.address(self))

    def find_device(self, name: str | Device | None) -> Device:
        """Return the device of that name or, given None, the first.

        Raises:
            Refusal: There is no such device (ENODEV).
        """
        for device in self.devices:
            if name in (None, device, device.name):
                return device
        present = ", ".join(device.name for device in self.devices) or "no device"
        raise Refusal(f"find {name or 'a device'}", f"{self.name} has {present}", errno=errno.ENODEV)

    def open(self, device: str | Device | None = None, *, process: Process | None = None) -> Context:
        """Open a device, like `ibv_open_device`.

        Args:
            device: A device of this host, or its name. The default is the first.
            process: The process that owns the context, and closes it when it ends. The default is `host.process`.

        Raises:
            Refusal: There is no such device (ENODEV), or it cannot be opened.
            ClosedError: The fabric is closed.
        """
        self.fabric.engine.require_open("open a device")
        owner, found = self.own_process("open a device", process), self.find_device(device)
        context = Call("open_device", owner, found).make(lambda: Context(found, owner, self.fabric.registry))
        context.is_users |= is_users(sys._getframe(1).f_code.co_filename)
        return context

    def dma_map(self, buffer: Buffer, device: str | Device | None = None) -> DMAMapping:
        """Give a writable buffer a bus address, for the DMA MR, fast registration and FMRs.

        The buffer is not copied. The device can read and write it until the mapping is closed.

        Raises:
            Refusal: There is no such device (ENODEV).
        """
        return self.find_device(device).dma_map(buffer)
