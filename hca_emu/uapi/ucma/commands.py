"""The commands of rdma/rdma_user_cm.h, by their numbers there. The rules are all in core/rdmacm."""

import ctypes
import errno
import sys
from typing import Any

from ..._engine.enums import EventType, QPState, QPType
from ...core.cm import RejectReason
from ...core.rdmacm import CMID, PortSpace, RdmaCMState
from ...core.sa import PathRecord
from ...errors import Refusal, UnsupportedError
from ..files import MustWait
from . import abi, convert
from .channel import ChannelFile, Handle, UcmaCommand, command

_QUERY_ADDR, _QUERY_PATH, _QUERY_GID = range(3)
_FULL_MEMBER, _SEND_ONLY = range(2)
_VENDOR_OPTION_NOT_SUPPORTED = 35
_IB_PATH = 1, 1  # an option's level and name
_OPTIONS = {(0, 0): ("tos", 1), (0, 1): ("reuse_address", 4), (0, 2): ("af_only", 4), (0, 3): ("ack_timeout", 1)}
_MOST_PATHS = 64


def _member(what: str, kind: Any, value: int) -> Any:
    try:
        return kind(value)
    except ValueError:
        raise Refusal(what, f"{value:#x} is no {kind.__name__}") from None


# Ids and events


@command(0, abi.CreateId, abi.Number)
def create_id(cmd: UcmaCommand) -> None:
    what, given, stack = "create an id", cmd.given, cmd.file.host.rdma_cm
    space = _member(what, PortSpace, given.port_space)
    qp_type = _member(what, QPType, given.qp_type) if space is PortSpace.IB and given.qp_type else None
    cmd.answer(bytes(abi.Number()))  # a bad address must not leave an id behind
    cm_id = cmd.call("create_id", stack, lambda: stack.create_id(cmd.file.channel, space, qp_type=qp_type))
    cmd.answer(bytes(abi.Number(cmd.file.add_handle(cm_id, given.uid).number)))


@command(1, abi.Request, abi.Number)
def destroy_id(cmd: UcmaCommand) -> None:
    handle = cmd.handle()
    cmd.call("destroy_id", handle.id, handle.id.close)
    cmd.file.release(handle)
    cmd.answer(bytes(abi.Number(handle.events_reported)))


@command(12, abi.Request, abi.UDParam)
def get_event(cmd: UcmaCommand) -> None:
    channel = cmd.file.channel
    if not channel.events:
        raise MustWait
    cmd.answer(bytes(cmd.room))  # nor may it lose an event
    event = cmd.call("get_cm_event", channel, channel.take)
    assert event is not None
    owner: Handle = event.owner.context
    named = event.context if isinstance(event.context, Handle) else owner
    for handle in {owner, named}:
        handle.events_reported += 1
    subject = named if event.listen_id is None else cmd.file.add_handle(event.id, 0)
    cmd.answer(convert.event(event, named.uid, subject.number))


@command(18, abi.Request, abi.Number)
def migrate_id(cmd: UcmaCommand) -> None:
    old = cmd.caller.other_file(cmd.given.option)
    if not isinstance(old, ChannelFile):
        raise Refusal("migrate an id", f"descriptor {cmd.given.option} is no event channel")
    handle = old.find(cmd.given.id)
    cmd.call("migrate_id", handle.id, lambda: handle.id.migrate(cmd.file.channel))
    cmd.answer(bytes(abi.Number(handle.events_reported)))


# Addresses and routes


def _choose_port_space(cm_id: CMID, raw: Any) -> None:
    if cm_id.port_space is PortSpace.IB and cm_id.state is RdmaCMState.IDLE:
        cm_id.port_space = convert.port_space_in(raw) or PortSpace.IB


@command(2, abi.BindIP)
@command(20, abi.Bind)
def bind(cmd: UcmaCommand) -> None:
    cm_id, address = cmd.handle().id, convert.address_from(cmd.given.address, cmd.given.size)
    _choose_port_space(cm_id, cmd.given.address)
    cmd.call("bind_addr", cm_id, lambda: cm_id.bind(address))


@command(3, abi.ResolveIP)
@command(21, abi.ResolveAddr)
def resolve_addr(cmd: UcmaCommand) -> None:
    given = cmd.given
    has_source = any(given.source) if given.source_size is None else given.source_size
    source = convert.address_from(given.source, given.source_size) if has_source else None
    destination = convert.address_from(given.destination, given.destination_size)
    cm_id, timeout = cmd.handle().id, given.timeout_ms / 1000
    _choose_port_space(cm_id, given.destination)
    cmd.call("resolve_addr", cm_id, lambda: cm_id.resolve_addr(destination, source=source, timeout=timeout))


@command(4, abi.Order)
def resolve_route(cmd: UcmaCommand) -> None:
    cm_id = cmd.handle().id
    cmd.call("resolve_route", cm_id, lambda: cm_id.resolve_route(cmd.given.value / 1000))


@command(5, abi.Request, abi.Route)
def query_route(cmd: UcmaCommand) -> None:
    cmd.answer(convert.route(cmd.handle().id))


@command(19, abi.Request, abi.Paths)
def query(cmd: UcmaCommand) -> None:
    cm_id, option = cmd.handle().id, cmd.given.option
    if option not in (_QUERY_ADDR, _QUERY_PATH, _QUERY_GID):
        raise UnsupportedError("query an id", f"there is no query {option}", errno=errno.ENOSYS)
    is_path = option == _QUERY_PATH
    cmd.answer(convert.paths(cm_id) if is_path else convert.addresses(cm_id, as_gids=option == _QUERY_GID))


@command(14, abi.SetOption)
def set_option(cmd: UcmaCommand) -> None:
    what, given, cm_id = "set an option", cmd.given, cmd.handle().id
    if (given.level, given.name) == _IB_PATH:
        path = _given_path(cmd)
        cmd.call("set_option", cm_id, lambda: cm_id.set_path(path))
        return
    if (given.level, given.name) not in _OPTIONS:
        raise UnsupportedError(what, f"level {given.level} has no option {given.name}", errno=errno.ENOSYS)
    name, size = _OPTIONS[given.level, given.name]
    if given.size != size:
        raise Refusal(what, f"optlen is {given.size}, and {name} takes {size}")
    value = int.from_bytes(cmd.caller.read(given.address, size), sys.byteorder)
    cmd.call("set_option", cm_id, lambda: cm_id.set_option(**{name: value}))


def _given_path(cmd: UcmaCommand) -> PathRecord:
    count, rest = divmod(cmd.given.size, ctypes.sizeof(abi.PathData))
    if not rest and count <= _MOST_PATHS:
        for path in abi.filled(abi.PathData * count, cmd.caller.read(cmd.given.address, cmd.given.size)):
            if path.flags == abi.PATH_FLAGS:
                return PathRecord.unpack(bytes(path.record))
    raise Refusal("set a path", "optval has no whole ibv_path_data that is primary, for GMPs and for both directions")


# Connections


@command(7, abi.Order)
def listen(cmd: UcmaCommand) -> None:
    cm_id = cmd.handle().id
    cmd.call("listen", cm_id, lambda: cm_id.listen(cmd.given.value))


@command(11, abi.Request, abi.QPAttr)
def init_qp_attr(cmd: UcmaCommand) -> None:
    state = _member("give a QP's attributes", QPState, cmd.given.option)
    cmd.answer(convert.qp_attr(cmd.handle().id.init_qp_attr(state)))


@command(6, abi.Connect)
def connect(cmd: UcmaCommand) -> None:
    cm_id, param = cmd.handle().id, cmd.given.param
    if not param.valid:
        raise Refusal("connect", "conn_param is missing")
    cmd.call("connect", cm_id, lambda: cm_id.connect(convert.private_data(param), **convert.offer(param)))


@command(8, abi.Accept)
def accept(cmd: UcmaCommand) -> None:
    handle, param = cmd.handle(), cmd.given.param
    cm_id = handle.id
    if not param.valid:
        cmd.call("establish", cm_id, cm_id.establish)
        return
    qkey = param.qkey if cm_id.local and cm_id.local.is_gid else 0
    cmd.call("accept", cm_id, lambda: cm_id.accept(convert.private_data(param), qkey=qkey, **convert.offer(param)))
    handle.uid = cmd.given.uid


@command(9, abi.Reject)
def reject(cmd: UcmaCommand) -> None:
    cm_id, reason = cmd.handle().id, cmd.given.reason or RejectReason.CONSUMER_DEFINED
    if reason not in (RejectReason.CONSUMER_DEFINED, _VENDOR_OPTION_NOT_SUPPORTED):
        raise Refusal("reject", f"a program cannot give the reason {reason}")
    cmd.call("reject", cm_id, lambda: cm_id.reject(convert.private_data(cmd.given), reason))


@command(10, abi.Order)
def disconnect(cmd: UcmaCommand) -> None:
    cm_id = cmd.handle().id
    cmd.call("disconnect", cm_id, cm_id.disconnect)


@command(15, abi.Order)
def notify(cmd: UcmaCommand) -> None:
    cm_id = cmd.handle().id
    if cmd.given.value != EventType.COMM_EST:
        raise Refusal("notify", f"event {cmd.given.value} is not IBV_EVENT_COMM_EST")
    cmd.call("notify", cm_id, cm_id.notify)


# Multicast


@command(16, abi.JoinIP, abi.Number)
@command(22, abi.Join, abi.Number)
def join(cmd: UcmaCommand) -> None:
    given = cmd.given
    if given.flags not in (_FULL_MEMBER, _SEND_ONLY):
        raise Refusal("join a multicast group", f"join_flags is {given.flags}")
    group, send_only = convert.address_from(given.address, given.size), given.flags == _SEND_ONLY
    cm_id = cmd.handle().id
    handle = cmd.file.add_handle(cm_id, given.uid, group)
    try:
        cmd.answer(bytes(abi.Number(handle.number)))
        cmd.call("join_multicast", cm_id, lambda: cm_id.join_multicast(group, send_only=send_only, context=handle))
    except BaseException:
        cmd.file.release(handle)
        raise


@command(17, abi.Request, abi.Number)
def leave(cmd: UcmaCommand) -> None:
    handle = cmd.file.find(cmd.given.id, is_group=True)
    group = handle.group
    assert group is not None
    cmd.call("leave_multicast", handle.id, lambda: handle.id.leave_multicast(group))
    cmd.file.release(handle)
    cmd.answer(bytes(abi.Number(handle.events_reported)))
