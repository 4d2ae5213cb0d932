"""RoCE: an Ethernet in place of a subnet manager, and the network interface behind each port."""

from .netdev import NetDevice
from .network import Ethernet

__all__ = ["Ethernet", "NetDevice"]
