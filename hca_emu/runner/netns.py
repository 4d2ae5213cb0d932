"""`run --private-network`: a network namespace with only loopback, so that parallel runs can use the same TCP port."""

import errno
import fcntl
import os
import socket
import struct

from ..errors import Refusal
from ..uapi import libc

_CLONE_NEWUSER, _CLONE_NEWNET = 0x10000000, 0x40000000
_SIOCSIFFLAGS = 0x8914
_LOOPBACK_UP = struct.pack("16sH22x", b"lo", 1)
_WHAT_FORBIDS = (
    "leave out --private-network and give each run its own ports; or allow user namespaces (sysctl "
    "user.max_user_namespaces, on Ubuntu kernel.apparmor_restrict_unprivileged_userns=0, in Docker a seccomp profile "
    "that allows unshare)"
)


def _unshare_as_ordinary_user() -> None:
    """The user namespace maps our ids to themselves, so programs have those, and no capabilities."""
    uid, gid = os.geteuid(), os.getegid()
    libc.unshare(_CLONE_NEWUSER | _CLONE_NEWNET)
    for name, text in (("setgroups", "deny"), ("uid_map", f"{uid} {uid} 1"), ("gid_map", f"{gid} {gid} 1")):
        with open(f"/proc/self/{name}", "w") as file:
            file.write(text)


def enter_private_network() -> None:
    """The supervisor goes in too, to see the programs' listeners. It must have only one thread."""
    try:
        try:
            libc.unshare(_CLONE_NEWNET)
        except PermissionError:
            _unshare_as_ordinary_user()
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
            fcntl.ioctl(handle, _SIOCSIFFLAGS, _LOOPBACK_UP)
    except OSError as error:
        why = "this system does not let this user make a network namespace"
        raise Refusal("make a private network", why, _WHAT_FORBIDS, errno=error.errno or errno.EPERM) from None


def _namespace(process: int | str, kind: str) -> str:
    return os.path.basename(os.path.realpath(f"/proc/{process}/ns/{kind}"))


def entering(pid: int) -> list[str]:
    """The words that put a command into that process's network, if it has another than ours."""
    options = [f"--{kind}" for kind in ("user", "net") if _namespace(pid, kind) != _namespace("self", kind)]
    return ["nsenter", f"--target={pid}", "--preserve-credentials", *options, "--"] if options else []
