"""IP over InfiniBand, in datagram mode (RFC 4391) and connected mode (RFC 4755), with enough IPv4 for ping and UDP."""

from .behaviour import LINUX_2005, TODAY, Behaviour, Flush
from .interface import Interface
from .packets import LinkAddress
from .sockets import UDPSocket

__all__ = ["LINUX_2005", "TODAY", "Behaviour", "Flush", "Interface", "LinkAddress", "UDPSocket"]
