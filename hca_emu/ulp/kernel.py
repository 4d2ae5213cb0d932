"""Kernel conventions for the ULPs: return codes, checksums and Oops reports."""

import traceback
from collections.abc import Callable
from typing import Any, TypeVar

from .. import Host, Oops, QueuePair

T = TypeVar("T")


def ib_modify_qp(qp: QueuePair | None, **changes: Any) -> None:
    """The kernel's does not check its pointer."""
    if qp is None:
        raise Oops("ib_modify_qp", "a NULL pointer")
    qp.modify(**changes)


def return_code(error: OSError) -> int:
    return -(error.errno or 0)


def checksum(data: bytes) -> int:
    """The Internet checksum. Over data that includes a correct one, it is 0."""
    number = int.from_bytes(data) << 8 * (len(data) % 2)
    return -number % 0xFFFF if number else 0xFFFF


def system_call(host: Host, command: str, handler: Callable[[], T]) -> T:
    """Run kernel code for a command. An Oops is logged and raised."""
    try:
        return handler()
    except Oops as oops:
        callers = [name for name in _kernel_frames(oops) if name != oops.function]
        _log_oops(host, command, [oops.function, *callers])
        raise


def _kernel_frames(error: Exception) -> list[str]:
    """Innermost first. Functions that stand for the kernel's have its names, each with a subsystem's prefix."""
    names = (frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__))
    return [name for name in names if "_" in name[1:] and name[0] != "_"][:0:-1]


def _log_oops(host: Host, command: str, frames: list[str]) -> None:
    if host.device.profile.driver == "ehca":  # only POWER machines have one
        frames = [f".{name}" for name in frames]
        head = ["Oops: Kernel access of bad area, sig: 11 [#1]", f"DAR: {0:016x}", f"TASK: '{command}'", "NIP"]
    else:
        head = ["Unable to handle kernel paging request", "Oops: 0002 [1] SMP", f"comm: {command}", "RIP:"]
    for line in (*head[:-1], f"{head[-1]} {frames[0]}", "Call Trace:", *(f" {name}" for name in frames[1:])):
        host.log.write(line)
