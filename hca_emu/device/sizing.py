"""How each driver rounds queue sizes, and how large that makes the queue's buffer."""

from typing import NamedTuple

from .._engine.enums import QPType
from .profile import Profile
from .quirks.kernel import QUEUE_QUIRKS

_CQE_BYTES = 32
_SGE_BYTES = 16
_SEND_HEADER_BYTES = 48
_PREFETCH_BYTES = 2048  # mlx4 reads this far ahead in a send queue
_INLINE_HEADER_BYTES = 4
_WQE_BLOCK_BYTES = 64
# What comes before the data in a send WQE. mlx5 leaves room to bind a window on any connected QP.
_MLX5_HEADER_BYTES = {QPType.RC: 192, QPType.UC: 192, QPType.XRC_SEND: 208}
_MLX4_HEADER_BYTES = dict.fromkeys(_MLX5_HEADER_BYTES, 32)
_DATAGRAM_HEADER_BYTES = 64


class QueueSize(NamedTuple):
    depth: int  # what the caller is granted
    size: int  # of the buffer, in bytes
    slots: int


def power_of_two(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()


def completion_ring(profile: Profile, entries: int) -> QueueSize:
    slots = entries + 1 if profile.cq_rounding == "exact" else power_of_two(entries + 1)
    return QueueSize(min(slots - 1, profile.max_cqe), slots * _CQE_BYTES, slots)


def send_ring(profile: Profile, requests: int, sges: int, inline: int) -> QueueSize:
    stride = power_of_two(_SEND_HEADER_BYTES + max(_SGE_BYTES * sges, inline))
    spare = _PREFETCH_BYTES // stride + 1 if profile.queue_rounding == "headroom" else 0
    return _ring(profile, requests, spare, stride, profile.max_qp_wr)


def inline_capacity(profile: Profile, qp_type: QPType, sges: int, inline: int) -> int:
    """The room for inline data in a send WQE, once the provider has rounded that up."""
    if profile.inline_rounding == "mlx5":
        header = _MLX5_HEADER_BYTES.get(qp_type, _DATAGRAM_HEADER_BYTES)
        size = header + max(_SGE_BYTES * sges, _INLINE_HEADER_BYTES + inline)
        inline = _blocks(size) * _WQE_BLOCK_BYTES - header - _INLINE_HEADER_BYTES
    elif profile.inline_rounding == "mlx4":
        header = _MLX4_HEADER_BYTES.get(qp_type, _DATAGRAM_HEADER_BYTES)
        size = power_of_two(header + _SGE_BYTES * sges)
        # Each block has an inline header of its own.
        while (room := size - header - _INLINE_HEADER_BYTES * _blocks(size - header)) < inline:
            size *= 2
        inline = room
    return min(inline, profile.max_inline_data)


def _blocks(size: int) -> int:
    return -(-size // _WQE_BLOCK_BYTES)


def receive_ring(profile: Profile, requests: int, sges: int) -> QueueSize:
    quirks = QUEUE_QUIRKS[profile.kernel_queues]
    size = max(quirks.recv_header_bytes + _SGE_BYTES * sges, quirks.min_recv_bytes)
    return _ring(profile, requests, 0, power_of_two(size), profile.max_qp_wr)


def shared_ring(profile: Profile, requests: int, sges: int) -> QueueSize:
    return _ring(profile, requests, 1, power_of_two(_SGE_BYTES * (sges + 1)), profile.max_srq_wr)


def _ring(profile: Profile, requests: int, spare: int, stride: int, limit: int) -> QueueSize:
    if not requests:
        return QueueSize(0, 0, 0)
    slots = requests + spare if profile.queue_rounding == "exact" else power_of_two(requests + spare)
    return QueueSize(min(slots - spare, limit), slots * stride, slots)
