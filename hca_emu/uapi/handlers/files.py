"""The requests of the shim's libc layer. A body is a path."""

import errno
import os
from typing import TYPE_CHECKING

from ...errors import Refusal
from ..schema import Reply, refused
from ..session import Session, handles

if TYPE_CHECKING:
    from ..umad import UmadFile


@handles
def look_up(session: Session, host: str, body: str, follow: bool, opening: bool) -> Reply:
    from ..files.tree import NoSuchPath

    machine = session.kernel.host(host)
    try:
        reply = session.kernel.files.mirror.look_up(machine, body, follow=follow, opening=opening)
    except NoSuchPath as error:  # which needs no explaining
        return refused(error.errno or errno.ENOENT)
    if any(f"/infiniband/{device.name}/" in str(reply.fields.get("path")) for device in machine.devices):
        session.kernel.device_was_inspected = True
    return reply


@handles
def open_file(session: Session, host: str, body: str, flags: int) -> Reply:
    return session.kernel.files.open(session, session.kernel.host(host), body, flags)


@handles
def use_file(session: Session, fd: int, operation: str, address: int, size: int) -> Reply:
    return session.kernel.files.use(session, fd, operation, address, size)


def _umad_file(session: Session, fd: int) -> "UmadFile":
    from ..umad import UmadFile

    if not isinstance(file := session.kernel.files.opened_as(os.fstat(fd)), UmadFile):
        raise Refusal("use a umad file", "it is not one of this run's", errno=errno.EBADF)
    return file


@handles
def open_mad_gate(session: Session, fd: int) -> Reply:
    file = _umad_file(session, fd)
    assert file.peer is not None
    return Reply({"gate": file.gate}, fds=[file.peer.fileno()])


@handles
def finish_mad(session: Session, fd: int, address: int, is_answer: bool, sent_ns: int) -> None:
    _umad_file(session, fd).take_over(session, address, is_answer, sent_ns)


@handles
def port_address(session: Session, host: str, index: int) -> Reply:
    """Past the host's last port, the address is 0."""
    from ...core.directory import ports_of

    machine = session.kernel.host(host)
    ports = ports_of(machine)
    return Reply({"address": int(machine.fabric.directory.address(machine, ports[index])) if index < len(ports) else 0})
