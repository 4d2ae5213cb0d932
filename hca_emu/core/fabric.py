"""What a host's management stack needs of its fabric."""

import abc
import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Protocol

from ..device import NodeTable, Port
from ..host.fabric import BaseFabric
from ..verbs import Registry
from .host import KernelHost

if TYPE_CHECKING:
    from ..device.netdev import Segment
    from .directory import AddressDirectory
    from .mad import Mad
    from .mad.port import MadPort


class BuiltInSM(Protocol):
    @property
    def running(self) -> bool: ...
    @property
    def port(self) -> Port: ...
    def ports(self) -> object: ...


class BuiltInSA(Protocol):
    def receive(self, port: "MadPort", mad: "Mad", /) -> None: ...
    def trouble(self) -> str | None: ...


class CoreFabric(BaseFabric, abc.ABC):
    nodes: NodeTable
    registry: Registry
    hosts: Mapping[str, KernelHost]
    ethernet: "Segment | None"

    @property
    @abc.abstractmethod
    def sm(self) -> BuiltInSM: ...

    @property
    @abc.abstractmethod
    def sa(self) -> BuiltInSA: ...

    @functools.cached_property
    def directory(self) -> "AddressDirectory":
        """The table of which port has which LID, GID and IP address.

        :meta private:
        """
        from .directory import AddressDirectory

        return AddressDirectory(self)
