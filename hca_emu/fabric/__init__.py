"""The fabric: hosts, switches and the links between them."""

from ..device import Link
from .fabric import Fabric, watch_new_fabrics
from .host import Host
from .switch import Switch
