"""Reliable Datagram Sockets over InfiniBand, as of 2008, and a load like that of rds-stress."""

from .peer import RDMA
from .stress import BogusHeader, Stress
from .transport import Socket, Transport

__all__ = ["RDMA", "BogusHeader", "Socket", "Stress", "Transport"]
