"""The kernel's ib_umad: /dev/infiniband/umad* and issm*, on the host's MAD layer."""

from .file import UmadFile
from .issm import IssmFile

__all__ = ["IssmFile", "UmadFile"]
