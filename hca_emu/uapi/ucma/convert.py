"""Between rdma_cm's values and the kernel's structs."""

import ctypes
import errno
import ipaddress
import socket
from typing import Any

from ..._engine.enums import MASK_BITS, QPType
from ...core.rdmacm import CMID, Address, CMEvent, PortSpace
from ...core.rdmacm.addresses import service_id
from ...errors import Refusal
from ...verbs import AddressVector, QPChanges
from . import abi

AF_IB = 27
_SOCKADDRS = {socket.AF_INET: abi.SockaddrIn, socket.AF_INET6: abi.SockaddrIn6, AF_IB: abi.SockaddrIB}
_OFFER = ("qp_num", "srq", "responder_resources", "initiator_depth", "flow_control", "retry_count", "rnr_retry_count")


def _sockaddr(raw: Any, size: int | None) -> Any:
    family = abi.filled(abi.SockaddrIn, bytes(raw)).family
    if family not in _SOCKADDRS:
        raise Refusal("use an address", f"its family is {family}", "use IPv4, IPv6 or AF_IB", errno=errno.EAFNOSUPPORT)
    kind = _SOCKADDRS[family]
    if ctypes.sizeof(kind) > ctypes.sizeof(raw) or size not in (None, ctypes.sizeof(kind)):
        raise Refusal("use an address", f"one of family {family} has {ctypes.sizeof(kind)} bytes")
    return abi.filled(kind, bytes(raw))


def address_from(raw: Any, size: int | None) -> Address:
    given = _sockaddr(raw, size)
    ip = ipaddress.ip_address(bytes(given.address))
    if given.family == AF_IB:
        return Address(ip, given.sid & given.sid_mask & 0xFFFF, given.pkey)
    return Address(ip, given.port)


def port_space_in(raw: Any) -> PortSpace | None:
    """The one that an AF_IB address' service id names."""
    given = _sockaddr(raw, None)
    named = (given.sid & given.sid_mask) >> 16 if given.family == AF_IB else None
    return next((space for space in PortSpace if space == named), None)


def sockaddr(address: Address | None, space: PortSpace) -> bytes:
    if address is None:
        return b""
    packed = tuple(address.ip.packed)
    if address.is_gid:
        return bytes(abi.SockaddrIB(AF_IB, address.pkey, 0, packed, service_id(space, address.port), 2**64 - 1))
    if address.ip.version == 4:
        return bytes(abi.SockaddrIn(socket.AF_INET, address.port, packed))
    return bytes(abi.SockaddrIn6(socket.AF_INET6, address.port, 0, packed))


def private_data(holder: Any) -> bytes:
    return bytes(holder.private_data)[: holder.private_data_len]


def offer(param: Any) -> dict[str, int]:
    return {name: getattr(param, name) for name in _OFFER}


def _ah_attr(av: AddressVector | None) -> Any:
    if av is None:
        return abi.AHAttr()
    fields = av.to_fields("give an address")
    return abi.AHAttr(**fields | {"dgid": tuple(fields["dgid"])})


def qp_attr(changes: QPChanges) -> bytes:
    fields = {**changes, "av": _ah_attr(av if isinstance(av := changes.get("av"), AddressVector) else None)}
    return bytes(abi.QPAttr(mask=sum(MASK_BITS[name] for name in changes), **fields))


def event(happened: CMEvent, uid: int, number: int) -> bytes:
    data = happened.private_data
    fields = {"private_data": abi.filled(abi.PRIVATE_DATA, data), "private_data_len": len(data)}
    if happened.id.qp_type is QPType.UD:
        param = abi.UDParam(happened.qp_num, happened.qkey, _ah_attr(happened.av), **fields)
    else:
        param = abi.ConnParam(**fields, **(offer(happened.param) if happened.param else {}))
    return bytes(abi.Event(uid, number, happened.type, happened.status))[: abi.Event.param.offset] + bytes(param)


def _device_of(cm_id: CMID) -> dict[str, int]:
    return {"node_guid": cm_id.port.node.guid, "port_num": cm_id.port.number} if cm_id.port else {}


def addresses(cm_id: CMID, *, as_gids: bool) -> bytes:
    ends = [cm_id.local, cm_id.remote]
    if as_gids:
        pairs = (cm_id.sgid, cm_id.local), (cm_id.dgid, cm_id.remote)
        ends = [Address.of(gid, end.port if end else 0)._replace(pkey=cm_id.pkey) for gid, end in pairs]
    packed = [sockaddr(end, cm_id.port_space) for end in ends]
    answer = abi.Addresses(**_device_of(cm_id), pkey=cm_id.pkey if cm_id.port else 0)
    answer.source_size, answer.destination_size = map(len, packed)
    answer.source, answer.destination = (abi.filled(abi.SOCKADDR_STORAGE, end) for end in packed)
    return bytes(answer)


def paths(cm_id: CMID) -> bytes:
    if cm_id.path is None:
        return bytes(abi.Paths())
    return bytes(abi.Paths(1)) + bytes(abi.PathData(abi.PATH_FLAGS, 0, tuple(bytes(cm_id.path))))


def route(cm_id: CMID) -> bytes:
    answer = abi.Route(**_device_of(cm_id), path_count=cm_id.path is not None)
    ends = (sockaddr(end, cm_id.port_space) for end in (cm_id.local, cm_id.remote))
    answer.source, answer.destination = (abi.filled(abi.SOCKADDR_IN6, end) for end in ends)
    if cm_id.path is not None:
        answer.path = abi.UserPath(**{name: getattr(cm_id.path, name) for name, _ in abi.UserPath._fields_[2:]})
    answer.path.sgid, answer.path.dgid = tuple(cm_id.sgid), tuple(cm_id.dgid)
    answer.path.pkey = cm_id.pkey
    return bytes(answer)
