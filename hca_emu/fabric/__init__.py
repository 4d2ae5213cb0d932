"""The fabric: hosts, switches and the links between them."""

from .fabric import Fabric
from .host import Host
from .topology import Link, Switch

__all__ = ["Fabric", "Host", "Link", "Switch"]
