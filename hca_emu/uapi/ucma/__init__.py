"""/dev/infiniband/rdma_cm: the kernel's interface to librdmacm, on top of a host's rdma_cm."""

from . import commands  # noqa: F401  (importing them registers them)
from .channel import ChannelFile

__all__ = ["ChannelFile"]
