"""What /proc says of a process. One whose main thread has ended lives on, though /proc/PID shows an empty zombie."""

import os
from typing import NamedTuple

_THREADS_FIELD = 15  # after the state and the parent


class ProcessStatus(NamedTuple):
    is_alive: bool
    parent: int


def status_of(pid: int) -> ProcessStatus:
    """OSError once it has been reaped."""
    with open(f"/proc/{pid}/stat", "rb") as stat:
        state, parent, *fields = stat.read().rpartition(b")")[2].split()
    return ProcessStatus(state not in b"ZX" or fields[_THREADS_FIELD] != b"1", int(parent))


def descriptor_directory(pid: int) -> str:
    """/proc/PID/fd, by way of a thread that has not ended."""
    if os.path.exists(f"/proc/{pid}/cwd"):
        return f"/proc/{pid}/fd"
    others = (tid for tid in os.listdir(f"/proc/{pid}/task") if tid != str(pid))
    return f"/proc/{pid}/task/{next(others, pid)}/fd"
