"""Captures as ibdump writes them: a pcap file of ERF records, each a packet from its LRH to its VCRC."""

import errno
import os
import struct
from typing import Any

from .framing import infiniband_frame
from .output import Output

_LINKTYPE_ERF = 197
_FILE_HEADER = struct.pack("<IHHiIII", 0xA1B2C3D4, 2, 4, 0, 0, 65535, _LINKTYPE_ERF)
_TIMES = struct.Struct("<IIIIII")  # pcap's record header, and ERF's time stamp
_ERF = struct.Struct(">BBHHH")
_ERF_HEADER_BYTES = 16
_ERF_INFINIBAND = 21  # ERF has a type for Ethernet too, so one file can hold both link layers
_ERF_VARYING_LENGTH = 0x04


class CaptureWriter(Output):
    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__(path, "capture")
        self._loss: OSError | None = None
        self._write(_FILE_HEADER)

    def add(self, time_ns: int, packet: Any, payload: bytes) -> None:
        """`packet` is a struct hca_packet_record."""
        if len(payload) != packet.length:
            return  # its sender could not read it, so it never left
        erf_type, frame = _ERF_INFINIBAND, infiniband_frame(packet, payload)
        seconds, nanoseconds = divmod(time_ns, 10**9)
        seconds &= 0xFFFF_FFFF
        size = _ERF_HEADER_BYTES + len(frame)
        times = _TIMES.pack(seconds, nanoseconds // 1000, size, size, (nanoseconds << 32) // 10**9, seconds)
        self._write(times + _ERF.pack(erf_type, _ERF_VARYING_LENGTH, size, 0, len(frame)) + frame)

    def note_loss(self) -> None:
        why = f"{self._name} may lack packets: the supervisor stopped reading them for a while"
        self._loss = OSError(errno.ENOBUFS, why)

    def close(self) -> None:
        super().close()
        if self._loss is not None:
            raise self._loss
