"""The requests of the shim's libc layer. A body is a host's name, and then any path on a line of its own."""

import errno

from ..session import Session, handles
from ..wire import Reply


@handles
def look_up(session: Session, follow: int, opening: int, body: str) -> Reply:
    name, _, path = body.partition("\n")
    host = session.kernel.host(name)
    try:
        return session.kernel.files.mirror.look_up(host, path, follow=bool(follow), opening=bool(opening))
    except (FileNotFoundError, NotADirectoryError) as error:  # which need no explaining
        return Reply({"errno": error.errno or errno.ENOENT})


@handles
def open_file(session: Session, flags: int, body: str) -> Reply:
    name, _, path = body.partition("\n")
    return Reply(fds=[session.kernel.files.open(session, session.kernel.host(name), path, flags)], gives_fds=True)


@handles
def use_file(session: Session, fd: int, address: int, size: int, body: str) -> Reply:
    """`body` is the operation."""
    return session.kernel.files.use(session, fd, body, address, size)


@handles
def port_address(session: Session, index: int, body: str = "") -> Reply:
    """Past the host's last port, the reply is empty."""
    from ...subnet.directory import ports_of

    host = session.kernel.host(body)
    ports = ports_of(host)
    return Reply({"address": int(host.fabric.directory.address(host, ports[index]))} if index < len(ports) else {})
