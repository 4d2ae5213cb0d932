"""How each driver rounds queue sizes, and how large that makes the queue's buffer."""

from typing import NamedTuple

from .profile import Profile

_CQE_BYTES = 32
_SGE_BYTES = 16
_SEND_HEADER_BYTES = 48
_MTHCA_WQE_BYTES = 64  # the least, and its receives have a header too
_PREFETCH_BYTES = 2048  # mlx4 reads this far ahead in a send queue


class Ring(NamedTuple):
    depth: int  # what the caller is granted
    size: int  # of the buffer, in bytes
    slots: int


def power_of_two(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()


def completion_ring(profile: Profile, entries: int) -> Ring:
    slots = entries + 1 if profile.cq_rounding == "exact" else power_of_two(entries + 1)
    return Ring(min(slots - 1, profile.max_cqe), slots * _CQE_BYTES, slots)


def send_ring(profile: Profile, requests: int, sges: int, inline: int) -> Ring:
    stride = power_of_two(_SEND_HEADER_BYTES + max(_SGE_BYTES * sges, inline))
    spare = _PREFETCH_BYTES // stride + 1 if profile.queue_rounding == "headroom" else 0
    return _ring(profile, requests, spare, stride, profile.max_qp_wr)


def receive_ring(profile: Profile, requests: int, sges: int) -> Ring:
    size = max(_SGE_BYTES * (sges + 1), _MTHCA_WQE_BYTES) if profile.kernel_queues == "mthca" else _SGE_BYTES * sges
    return _ring(profile, requests, 0, power_of_two(size), profile.max_qp_wr)


def shared_ring(profile: Profile, requests: int, sges: int) -> Ring:
    return _ring(profile, requests, 1, power_of_two(_SGE_BYTES * (sges + 1)), profile.max_srq_wr)


def _ring(profile: Profile, requests: int, spare: int, stride: int, limit: int) -> Ring:
    if not requests:
        return Ring(0, 0, 0)
    slots = requests + spare if profile.queue_rounding == "exact" else power_of_two(requests + spare)
    return Ring(min(slots - spare, limit), slots * stride, slots)
