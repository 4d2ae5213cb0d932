"""pcap files: InfiniBand as ibdump writes it, in ERF records from LRH to VCRC, and RoCE as tcpdump does."""

import errno
import os
import re
import struct
from typing import Any

from .framing import ethernet_frame, infiniband_frame
from .output import Output

_FILE_HEADER = struct.Struct("<IHHiIII")
_ERF_FILE = _FILE_HEADER.pack(0xA1B2C3D4, 2, 4, 0, 0, 65535, 197)
_ETHERNET_FILE = _FILE_HEADER.pack(0xA1B23C4D, 2, 4, 0, 0, 65535, 1)  # its times are in nanoseconds
_RECORD = struct.Struct("<IIII")
_TIMES = struct.Struct("<IIIIII")  # pcap's record header, and ERF's time stamp
_ERF = struct.Struct(">BBHHH")
_ERF_HEADER_BYTES = 16
_ERF_INFINIBAND = 21
_ERF_VARYING_LENGTH = 0x04


class CaptureWriter(Output):
    noun = "capture"
    opening = b"|".join(map(re.escape, (_ERF_FILE, _ETHERNET_FILE)))

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__(path)
        self._loss: OSError | None = None
        self._is_ethernet: bool | None = None

    def begin(self, is_ethernet: bool) -> None:
        """The first fabric that it is given decides the file's link type."""
        if self._is_ethernet is None:
            self._is_ethernet = is_ethernet
            self._write(_ETHERNET_FILE if is_ethernet else _ERF_FILE)
        elif self._is_ethernet != is_ethernet:
            raise ValueError(f"{self._name} cannot hold both InfiniBand and RoCE")

    def add(self, time_ns: int, packet: Any, payload: bytes) -> None:
        """`packet` is a struct hca_packet_record."""
        if len(payload) != packet.length:
            return  # its sender could not read it, so it never left
        seconds, nanoseconds = divmod(time_ns, 10**9)
        seconds &= 0xFFFF_FFFF
        if self._is_ethernet:
            frame = ethernet_frame(packet, payload)
            self._write(_RECORD.pack(seconds, nanoseconds, len(frame), len(frame)) + frame)
            return
        frame = infiniband_frame(packet, payload)
        size = _ERF_HEADER_BYTES + len(frame)
        times = _TIMES.pack(seconds, nanoseconds // 1000, size, size, (nanoseconds << 32) // 10**9, seconds)
        self._write(times + _ERF.pack(_ERF_INFINIBAND, _ERF_VARYING_LENGTH, size, 0, len(frame)) + frame)

    def note_loss(self) -> None:
        why = f"{self._name} may lack packets: the supervisor stopped reading them for a while"
        self._loss = OSError(errno.ENOBUFS, why)

    def close(self) -> None:
        self.begin(bool(self._is_ethernet))
        super().close()
        if self._loss is not None:
            raise self._loss
