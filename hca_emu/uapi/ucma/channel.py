"""An open /dev/infiniband/rdma_cm, which is an event channel, and the numbers by which a program knows its ids."""

import ctypes
import dataclasses
import errno
import itertools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from ...core.host import KernelHost
from ...core.rdmacm import CMID, Address, CMEvent, CMEventType, EventChannel
from ...errors import Refusal, UnsupportedError
from ...host import Process
from ...verbs import Call
from ..files import CallingProcess, DeviceFile
from . import abi

T = TypeVar("T")
Run = Callable[["UcmaCommand"], object]
_HEADER_BYTES = ctypes.sizeof(abi.Header)


@dataclasses.dataclass(eq=False)
class Handle:
    """An id or, with a `group`, one of its multicast memberships."""

    id: CMID
    uid: int  # the program's name for it. A request's new id has none until it is accepted
    group: Address | None = None
    number: int = 0
    events_reported: int = 0
    groups: list["Handle"] = dataclasses.field(default_factory=list)


class Numbers:
    """Numbers are reused, since librdmacm's own table of them is small."""

    def __init__(self) -> None:
        self.named: dict[int, Handle] = {}
        self._free: list[int] = []
        self._fresh = itertools.count()

    def add(self, handle: Handle) -> int:
        number = self._free.pop() if self._free else next(self._fresh)
        self.named[number] = handle
        return number

    def remove(self, number: int) -> None:
        del self.named[number]
        self._free.append(number)


class UcmaCommand(NamedTuple):
    file: "ChannelFile"
    caller: CallingProcess
    given: Any  # its struct
    room: int  # for the answer

    def handle(self) -> Handle:
        return self.file.find(self.given.id)

    def answer(self, data: bytes) -> None:
        self.caller.write(self.given.response, data[: self.room])

    def call(self, name: str, target: object, run: Callable[[], T]) -> T:
        """Let faults and the trace see it, as they do a verb."""
        return self.file.call(self.caller, name, target, run)


_COMMANDS: dict[int, tuple[Run, Any, int]] = {}  # each with its struct, and the least room for its answer
# By host and not by file, since an id keeps its number when it migrates.
_NUMBERS: weakref.WeakKeyDictionary[KernelHost, Numbers] = weakref.WeakKeyDictionary()


def command(number: int, struct: Any, answer: Any = None) -> Callable[[Run], Run]:
    def register(run: Run) -> Run:
        _COMMANDS[number] = run, struct, ctypes.sizeof(answer) if answer else 0
        return run

    return register


class _UcmaChannel(EventChannel):
    def __init__(self, process: Process, file: DeviceFile) -> None:
        super().__init__(process)
        self._file = file

    def put(self, event: CMEvent) -> None:
        """Until it is accepted a new id has no name to report under, and the accept will fail instead."""
        handle: Handle = event.id.context  # a new id has its listener's at first
        if event.type is CMEventType.CONNECT_REQUEST or (handle.id is event.id and handle.uid):
            super().put(event)
            self._file.wake()


class ChannelFile(DeviceFile):
    def __init__(self, host: KernelHost, caller: CallingProcess) -> None:
        super().__init__(host)
        process = caller.session.process_on(host)
        self.channel = self.call(caller, "create_event_channel", host.rdma_cm, lambda: _UcmaChannel(process, self))
        self._numbers = _NUMBERS.setdefault(host, Numbers())

    def call(self, caller: CallingProcess, name: str, target: object, run: Callable[[], T]) -> T:
        return Call(f"rdma_{name}", caller.session.process_on(self.host), target).make(run)

    def add_handle(self, cm_id: CMID, uid: int, group: Address | None = None) -> Handle:
        handle = Handle(cm_id, uid, group)
        handle.number = self._numbers.add(handle)
        if group is None:
            cm_id.context = handle
        else:
            cm_id.context.groups.append(handle)
        return handle

    def release(self, handle: Handle) -> None:
        for gone in (handle, *handle.groups):
            self._numbers.remove(gone.number)
        if handle.group is not None:
            handle.id.context.groups.remove(handle)

    def find(self, number: int, *, is_group: bool = False) -> Handle:
        handle = self._numbers.named.get(number)
        what = f"use {'multicast group' if is_group else 'rdma_cm id'} {number}"
        if handle is None or (handle.group is not None) != is_group:
            raise Refusal(what, "there is none of that number", errno=errno.ENOENT)
        if handle.id.channel is not self.channel:
            raise Refusal(what, "it is on another event channel")
        return handle

    @property
    def readable(self) -> bool:
        return bool(self.channel.events)

    def write(self, caller: CallingProcess, address: int, size: int) -> int:
        what = "take an rdma_cm command"
        data = caller.read(address, min(size, _HEADER_BYTES + 0xFFFF))
        header = abi.filled(abi.Header, data)
        if size < _HEADER_BYTES + header.in_size:
            raise Refusal(what, f"{size} bytes are too few for it")
        if header.command not in _COMMANDS:
            code = errno.ENOSYS if header.command < max(_COMMANDS) else errno.EINVAL
            raise UnsupportedError(what, f"command {header.command} is not offered", errno=code)
        run, struct, least_room = _COMMANDS[header.command]
        if header.out_size < least_room:
            raise Refusal(what, f"its answer needs {least_room} bytes", errno=errno.ENOSPC)
        given = abi.filled(struct, data[_HEADER_BYTES : _HEADER_BYTES + header.in_size])
        run(UcmaCommand(self, caller, given, header.out_size))
        return size

    def flush(self, caller: CallingProcess) -> None:
        self.call(caller, "destroy_event_channel", self.channel, lambda: None)

    def close(self) -> None:
        for cm_id in self.channel.ids:
            if cm_id.context.id is cm_id:
                self.release(cm_id.context)
        self.channel.close()
