"""The requests of the shim's libc layer. A body is a host's name, and then any path on a line of its own."""

import errno
import os
from typing import TYPE_CHECKING

from ...errors import Refusal
from ..messages import Reply
from ..session import Session, handles

if TYPE_CHECKING:
    from ..umad import UmadFile


@handles
def look_up(session: Session, follow: int, opening: int, body: str) -> Reply:
    from ..files.tree import NoSuchPath

    name, _, path = body.partition("\n")
    host = session.kernel.host(name)
    try:
        reply = session.kernel.files.mirror.look_up(host, path, follow=bool(follow), opening=bool(opening))
    except NoSuchPath as error:  # which needs no explaining
        return Reply({"errno": error.errno})
    if any(f"/infiniband/{device.name}/" in reply.body for device in host.devices):
        session.kernel.device_was_inspected = True
    return reply


@handles
def open_file(session: Session, flags: int, body: str) -> Reply:
    name, _, path = body.partition("\n")
    return session.kernel.files.open(session, session.kernel.host(name), path, flags)


@handles
def use_file(session: Session, fd: int, address: int, size: int, body: str) -> Reply:
    """`body` is the operation."""
    return session.kernel.files.use(session, fd, body, address, size)


def _umad_file(session: Session, fd: int) -> "UmadFile":
    from ..umad import UmadFile

    if not isinstance(file := session.kernel.files.opened_as(os.fstat(fd)), UmadFile):
        raise Refusal("use a umad file", "it is not one of this run's", errno=errno.EBADF)
    return file


@handles
def lend_umad_inlet(session: Session, fd: int) -> Reply:
    file = _umad_file(session, fd)
    assert file.inlet is not None
    return Reply({"gate": file.gate}, fds=[file.inlet.fileno()])


@handles
def take_over_mad(session: Session, fd: int, address: int, is_answer: int, sent_ns: int) -> Reply:
    _umad_file(session, fd).take_over(session, address, bool(is_answer), sent_ns)
    return Reply()


@handles
def port_address(session: Session, index: int, body: str = "") -> Reply:
    """Past the host's last port, the reply is empty."""
    from ...core.directory import ports_of

    host = session.kernel.host(body)
    ports = ports_of(host)
    return Reply({"address": int(host.fabric.directory.address(host, ports[index]))} if 0 <= index < len(ports) else {})
