"""The kernel's ways, for code that follows a kernel driver line by line."""

import traceback
from collections.abc import Callable
from typing import Any

from .. import Host, QueuePair, Refusal


class Oops(Exception):
    """Kernel code followed a NULL pointer."""


def ib_modify_qp(qp: QueuePair | None, **changes: Any) -> None:
    """As in the kernel, nothing checks the pointer."""
    qp.modify(**changes)  # type: ignore[union-attr]


def return_code(refusal: Refusal) -> int:
    return -refusal.errno


def system_call(host: Host, command: str, handler: Callable[[], None]) -> None:
    """Run kernel code for a command. Using None as an object is a NULL dereference: log it, and raise Oops."""
    try:
        handler()
    except AttributeError as error:
        if error.name is None or error.obj is not None:
            raise
        innermost, *callers = (frame.name for frame in reversed(traceback.extract_tb(error.__traceback__)[1:]))
        for line in ("Oops: Kernel access of bad area, sig: 11 [#1]", f"DAR: {0:016x}", f"TASK: '{command}'"):
            host.log.write(line)
        host.log.write(f"NIP .{innermost}")
        host.log.write("Call Trace:")
        for caller in callers:
            host.log.write(f" .{caller}")
        raise Oops(f"{command} followed a NULL pointer in {innermost}") from error
