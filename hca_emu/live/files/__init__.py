"""/sys/class/infiniband* and /dev/infiniband. c_ext/shim/libc is the other end."""

from .device_file import Caller, DeviceFile, MustWait
from .table import Files

__all__ = ["Caller", "DeviceFile", "Files", "MustWait"]
