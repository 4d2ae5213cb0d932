"""Who is waiting for a client, as /proc and the hosts' rdma_cm tell it."""

import contextlib
import os
from collections.abc import Iterable

from ..core.host import KernelHost
from ..uapi import procfs

_TCP_LISTEN = "0A"


def _tcp_sockets() -> list[list[str]]:
    rows: list[list[str]] = []
    for table in ("tcp", "tcp6"):
        with contextlib.suppress(FileNotFoundError), open(f"/proc/net/{table}") as file:
            rows += map(str.split, file)
    return rows


def tcp_listeners() -> list[int]:
    return [int(row[1].rpartition(":")[2], 16) for row in _tcp_sockets() if row[3] == _TCP_LISTEN]


def rdma_cm_listeners(host: KernelHost) -> list[int]:
    from ..core.rdmacm import RdmaCMState

    return [found.local.port for found in host.rdma_cm.ids if found.state is RdmaCMState.LISTEN and found.local]


def awaits_a_client(pid: int, hosts: Iterable[KernelHost]) -> bool:
    """The process listens, over TCP or rdma_cm, and has no connection."""
    from ..core.rdmacm import RdmaCMState

    files = set()
    with contextlib.suppress(OSError):
        files = {os.readlink(entry.path) for entry in os.scandir(procfs.descriptor_directory(pid))}
    listening = [row[3] == _TCP_LISTEN for row in _tcp_sockets() if f"socket:[{row[9]}]" in files]
    ids = (one for host in hosts for one in host.rdma_cm_ids)
    listening += [one.state is RdmaCMState.LISTEN for one in ids if one.channel.process.pid == pid]
    return bool(listening) and all(listening)
