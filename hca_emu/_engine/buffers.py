"""Memory and bytes that are exchanged with the engine, where no fabric is needed."""

from typing import Any

from .raw import ffi, lib


class BufferExport:
    """Holds a Python buffer at a fixed address until it is released."""

    def __init__(self, buffer: object) -> None:
        self._export = ffi.from_buffer(buffer)
        self.address = int(ffi.cast("uintptr_t", self._export))
        self.length = len(self._export)

    def release(self) -> None:
        ffi.release(self._export)


def av_struct(fields: dict[str, Any]) -> Any:
    return ffi.new("struct hca_av *", fields)


def grh_of(packet: Any, transport_bytes: int) -> bytes:
    """The 40 bytes of a traced packet's GRH or IP header. `transport_bytes` counts from the BTH to the ICRC."""
    header = ffi.new("uint8_t[]", lib.HCA_GRH_SIZE)
    lib.hca_network_header(header, ffi.addressof(packet, "av"), packet.sgid, transport_bytes)
    return bytes(header)


def vcrc(frame: bytes) -> bytes:
    return int(lib.hca_vcrc(frame, len(frame))).to_bytes(2, "little")
