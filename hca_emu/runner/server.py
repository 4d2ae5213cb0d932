"""Carries requests from each process's socket to its session, and notices when the process is gone."""

import array
import contextlib
import os
import socket
import struct
from collections.abc import Callable

from ..uapi import libc
from ..uapi.schema import MAX_FDS, MAX_MESSAGE_BYTES, Reply
from ..uapi.session import Session
from .loop import Loop

_CREDENTIALS = struct.Struct("iII")
_RIGHTS_SPACE = socket.CMSG_SPACE(MAX_FDS * array.array("i").itemsize)


class Server:
    def __init__(self, loop: Loop, path: str, open_session: Callable[[int], Session]) -> None:
        self._loop = loop
        self._open_session = open_session
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
        self._listener.bind(path)
        self._listener.listen(socket.SOMAXCONN)
        self._spare_fd = os.dup(self._listener.fileno())
        loop.watch(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        try:
            peer, _ = self._listener.accept()
        except OSError:
            self._refuse()
            return
        pid, _, _ = _CREDENTIALS.unpack(peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
        _ClientSocket(self._loop, peer, self._open_session(pid))

    def _refuse(self) -> None:
        """Out of descriptors: hang up on the caller, who would otherwise wait for ever."""
        os.close(self._spare_fd)
        with contextlib.suppress(OSError):
            self._listener.accept()[0].close()
        self._spare_fd = os.dup(self._listener.fileno())


class _ClientSocket:
    def __init__(self, loop: Loop, peer: socket.socket, session: Session) -> None:
        self._loop = loop
        self._peer = peer
        self._session = session
        self._pidfd: int | None = None
        peer.setblocking(False)
        loop.watch(peer.fileno(), self._serve)
        # A child that was cloned behind libc's back keeps the socket open, so the hang-up alone is not enough.
        with contextlib.suppress(OSError):
            self._pidfd = libc.pidfd_open(session.pid)
            loop.watch(self._pidfd, self._close, is_ending=True)

    def _serve(self) -> None:
        try:
            data, ancillary, _, _ = self._peer.recvmsg(MAX_MESSAGE_BYTES, _RIGHTS_SPACE, socket.MSG_CMSG_CLOEXEC)
        except BlockingIOError:
            return
        except OSError:
            data, ancillary = b"", []
        fds = [fd for _, _, rights in ancillary for fd in array.array("i", rights)]
        try:
            served = bool(data) and self._send(self._session.answer(data, fds))
        finally:
            for fd in fds:
                os.close(fd)
        if not served:
            self._close()

    def _send(self, reply: Reply) -> bool:
        """A process has one request open at a time, so its socket always has room."""
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", reply.fds))] if reply.fds else []
        try:
            self._peer.sendmsg([reply.encode()], rights, socket.MSG_NOSIGNAL)
        except OSError:
            return False
        finally:
            if reply.gives_fds:
                for fd in reply.fds:
                    os.close(fd)
        return True

    def _close(self) -> None:
        self._loop.unwatch(self._peer.fileno())
        if self._pidfd is not None:
            self._loop.unwatch(self._pidfd)
            os.close(self._pidfd)
        self._session.close()
        self._peer.close()
