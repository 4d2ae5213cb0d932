"""An open /dev/infiniband/issm*. One opening at a time holds it, and for so long the port says that it has an SM."""

import errno
import os
import weakref

from ...core.host import KernelHost
from ...device import Port
from ...device.node import write_is_sm
from ...errors import Refusal
from ..files import DeviceFile

_QUEUES: weakref.WeakKeyDictionary[Port, list["IssmFile"]] = weakref.WeakKeyDictionary()  # the holder comes first


class IssmFile(DeviceFile):
    def __init__(self, host: KernelHost, port: Port, flags: int) -> None:
        super().__init__(host)
        self._port = port
        self._queue = _QUEUES.setdefault(port, [])
        if self._queue and flags & os.O_NONBLOCK:
            fix = "stop that one, or run this one on another host with HCA_EMU_HOST"
            raise Refusal(f"run an SM on {port}", "another has its issm file open", fix, errno=errno.EAGAIN)
        self._queue.append(self)
        self._announce()

    def _announce(self) -> None:
        port, sm = self._port, self.host.fabric.sm
        has_sm = self._queue or (sm.running and port.link is not None and sm.port is port)
        write_is_sm(port, bool(has_sm))

    @property
    def is_opening(self) -> bool:
        return self._queue[0] is not self

    def close(self) -> None:
        was_holder = self._queue[0] is self
        self._queue.remove(self)
        self._announce()
        if was_holder and self._queue:
            self._queue[0].wake()
