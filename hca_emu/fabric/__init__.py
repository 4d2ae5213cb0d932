"""The fabric: hosts, switches and the links between them."""

from .fabric import Fabric, watch_new_fabrics
from .host import Host
from .switch import Link, Switch

__all__ = ["Fabric", "Host", "Link", "Switch", "watch_new_fabrics"]
