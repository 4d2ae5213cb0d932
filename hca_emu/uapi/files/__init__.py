"""/sys/class/infiniband* and /dev/infiniband. c_ext/shim/libc is the other end."""

from .device_file import CallingProcess, DeviceFile, MustWait

__all__ = ["CallingProcess", "DeviceFile", "MustWait"]
