"""An open /dev/infiniband/umad*. c_ext/shim/libc/umad.c takes requests to the firmware past it."""

import errno
import itertools
import socket

from ..._engine.enums import EventType
from ..._engine.raw import lib
from ...core.host import KernelHost
from ...core.mad.datagram import MAD_SIZE, RMPPHeader
from ...device import Device, Port
from ...device.node import require_room
from ...errors import ExhaustedError, Refusal, check_range
from ..files import CallingProcess, DeviceFile
from ..session import Session
from . import abi
from .agent import UserAgent
from .inbox import Inbox

_SHORTEST_MAD = 24 + RMPPHeader.size
_LONGEST_MAD = 1 << 28


class UmadFile(DeviceFile):
    socket_type = socket.SOCK_SEQPACKET

    def __init__(self, host: KernelHost, port: Port) -> None:
        super().__init__(host)
        self._port = host.mad.port(port)
        self._actor = port.node.engine.actor
        self._agents: dict[int, UserAgent] = {}
        self._inbox = Inbox(self._port.scheduler, self.wake)
        self._header_bytes = abi.OLD_HEADER_BYTES
        self._has_registered = False
        self.gate = require_room(lib.hca_mad_gate_create(self._actor, port.node.ref, port.number), "open a umad file")
        self._port.device.observers.append(self._observe)

    def _observe(self, event: EventType, element: Port | Device) -> None:
        if event is EventType.DEVICE_FATAL:
            self._unregister_all()
            self._inbox.stay_readable()

    def close(self) -> None:
        self._port.device.observers.remove(self._observe)
        self._unregister_all()
        self._inbox.close()
        lib.hca_mad_gate_destroy(self._actor, self.gate)

    # Agents

    def ioctl(self, caller: CallingProcess, address: int, request: int) -> int:
        if request == abi.ENABLE_PKEY:
            if self._has_registered:
                raise Refusal("enable P_Key indexes", "an agent has been registered", "enable them first")
            self._header_bytes = abi.HEADER_BYTES
        elif request == abi.UNREGISTER_AGENT:
            self._unregister(*abi.U32.unpack(caller.read(address, abi.U32.size)))
        elif request == abi.REGISTER_AGENT:
            asked = abi.Registration.unpack(caller.read(address, abi.argument_bytes(request)))
            self._register(caller, address, asked, self._header_bytes)
        elif request == abi.REGISTER_AGENT2:
            asked = abi.Registration.unpack2(caller.read(address, abi.argument_bytes(request)))
            self._register(caller, address, asked, self._header_bytes if self._has_registered else abi.HEADER_BYTES)
        else:
            return super().ioctl(caller, address, request)
        return 0

    def _register(self, caller: CallingProcess, address: int, asked: abi.Registration, header_bytes: int) -> None:
        what = f"register an agent on {self._port.port}"
        self._port.device.require_working(what)
        if asked.flags & ~abi.USER_RMPP:
            caller.write(address + abi.FLAGS_OFFSET, abi.U32.pack(abi.USER_RMPP))
            raise Refusal(what, f"its flags are {asked.flags:#x}, and the only one is {abi.USER_RMPP}")
        number = next(itertools.filterfalse(self._agents.__contains__, itertools.count()))
        if number == lib.HCA_MAD_AGENTS:
            raise ExhaustedError(what, f"the file has {number} agents", "unregister one, or open the port again")
        caller.write(address, abi.U32.pack(number))
        self._agents[number] = user = UserAgent(self._port, number, asked, self._deliver)
        self._header_bytes, self._has_registered = header_bytes, True
        if header_bytes == abi.HEADER_BYTES:
            lib.hca_mad_gate_admit(self._actor, self.gate, number, asked.qpn, user.agent.number)

    def _find(self, what: str, number: int) -> UserAgent:
        if number not in self._agents:
            raise Refusal(what, f"the file has no agent {number}", "use the id that the registration gave")
        return self._agents[number]

    def _unregister(self, number: int) -> None:
        self._find("unregister an agent", number).close()
        lib.hca_mad_gate_admit(self._actor, self.gate, number, 0, 0)
        del self._agents[number]

    def _unregister_all(self) -> None:
        for number in list(self._agents):
            self._unregister(number)

    # MADs

    def write(self, caller: CallingProcess, address: int, size: int, sent_ns: int | None = None) -> int:
        what, start = "send a MAD", self._header_bytes
        self._port.device.require_working(what)
        check_range(what, "its length", size - start, _SHORTEST_MAD, _LONGEST_MAD)
        packet = caller.read(address, size)
        header = abi.UmadHeader.unpack(packet[:start], self._port.port.number)
        self._find(what, header.agent_id).send(header, packet[start:], sent_ns)
        return size

    def take_over(self, session: Session, address: int, is_answer: bool, sent_ns: int) -> None:
        """The shim has a request that got no answer at once, or an answer that cannot wait in the socket."""
        caller, size = CallingProcess(session), abi.HEADER_BYTES + MAD_SIZE
        if is_answer:
            self._inbox.put(caller.read(address, size))
        else:
            self.write(caller, address, size, sent_ns)

    def _deliver(self, header: abi.UmadHeader, mad: bytes, is_solicited: bool) -> None:
        self._inbox.put(header.before(mad, self._header_bytes), is_solicited=is_solicited)

    def read(self, caller: CallingProcess, address: int, size: int) -> int:
        try:
            return self._read(caller, address, size)
        finally:
            self._inbox.spend_token()

    def _read(self, caller: CallingProcess, address: int, size: int) -> int:
        """A buffer that is too small for a long MAD gets its first segment, whose header has the length."""
        what, packets = "receive a MAD", self._inbox.packets
        self._port.device.require_working(what)
        if not packets:
            raise Refusal(what, "another reader has taken it", errno=errno.EAGAIN)
        packet = packets[0]
        first = packet[: self._header_bytes + MAD_SIZE]
        if size < len(first):
            raise Refusal(what, f"it needs {len(first)} bytes with its header, and the buffer has {size}")
        caller.write(address, packet if size >= len(packet) else first)
        return len(packets.popleft()) if size >= len(packet) else -errno.ENOSPC

    def sync_readiness(self, fd: int) -> None:
        """The inbox counts its own tokens."""
