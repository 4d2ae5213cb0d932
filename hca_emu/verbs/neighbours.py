"""Address resolution on RoCE, which Linux does inside modify_qp and create_ah. The errnos are its own."""

import errno
from typing import TYPE_CHECKING, Any

from .._engine import FIRST_MULTICAST_LID
from .._engine.enums import GIDType
from ..device import GIDEntry
from ..device.gids import gid_of, is_group, is_ipv4, is_link_local
from ..device.node import follow_route
from ..errors import Refusal
from ..errors.causes import gid_text, listed

if TYPE_CHECKING:
    from ..device.netdev import NetDevice

DEFAULT_HOP_LIMIT = 64


def resolve(what: str, netdev: "NetDevice", av: Any, *, for_mads: bool = False) -> None:
    """Fill in a struct hca_av with the Ethernet id that its dgid leads to. The CM keeps the GID that it began with."""
    netdev.network.catch_up()
    source, dgid = _source(what, netdev, av, for_mads), bytes(av.dgid)
    av.network, av.src_path_bits = source.network, 0
    if source.type is GIDType.ROCE_V1 and is_link_local(dgid):
        # The MAC address is in the GID, so nobody is asked.
        owner = netdev.network.owners.get(dgid)
        av.dlid = owner.eth_id if owner else 0
        return
    if is_ipv4(source.gid) != is_ipv4(dgid) and not (is_group(dgid) and source.type is GIDType.ROCE_V1):
        why = f"the GID in slot {source} and the dgid {gid_text(dgid)} are of different IP versions"
        raise Refusal(what, why, f"use the same kind of GID at both ends: {_slots(netdev)}")
    if is_group(dgid):
        av.dlid = FIRST_MULTICAST_LID
    else:
        av.dlid, av.hop_limit = find_neighbour(what, netdev, dgid).eth_id, DEFAULT_HOP_LIMIT


def _slots(netdev: "NetDevice") -> str:
    return f"{netdev.port} has the GID slots {listed([str(entry) for entry in netdev.gids])}"


def _source(what: str, netdev: "NetDevice", av: Any, or_former: bool) -> GIDEntry:
    size, entry = netdev.device.profile.gid_tbl_len, netdev.gid_in(av.sgid_index, or_former=or_former)
    if not av.is_global:
        why = "the address has no GRH, and the link layer is Ethernet, which has no LIDs"
        raise Refusal(what, why, f"set is_global, the peer's GID as dgid, and an sgid_index: {_slots(netdev)}")
    if entry is None:
        is_beyond = av.sgid_index >= size
        why = f"sgid_index is {av.sgid_index}, and that slot is empty on this Ethernet port"
        why = f"sgid_index is {av.sgid_index}, and this Ethernet port has {size} GID slots" if is_beyond else why
        fix = f"look the index up, and again after each GID_CHANGE: {_slots(netdev)}"
        raise Refusal(what, why, fix, errno=errno.EINVAL if is_beyond else errno.ENODATA)
    return entry


def find_neighbour(what: str, netdev: "NetDevice", gid: bytes) -> "NetDevice":
    """The interface that would answer a request for this address."""
    netdev.network.catch_up()
    owner, address = netdev.network.owners.get(gid), gid_text(gid)
    if owner is None or owner.device.removed:
        has_route = is_ipv4(gid) or is_link_local(gid) or not all(is_ipv4(gid_of(ip)) for ip in netdev.addresses)
        fix = "use a GID from the table of the peer's port"
        if not has_route:
            raise Refusal(what, f"{netdev.port} has no route to {address}", fix, errno=errno.ENETUNREACH)
        raise Refusal(what, f"nobody answered for {address}: no port has it", fix, errno=errno.ETIMEDOUT)
    if silence := _silence(netdev, owner, gid):
        why = f"nobody answered for {address}: {silence}"
        raise Refusal(what, why, "try again once both ports are ACTIVE and list their GIDs", errno=errno.ETIMEDOUT)
    return owner


def _silence(netdev: "NetDevice", owner: "NetDevice", gid: bytes) -> str:
    port = netdev.port
    for end in (netdev, owner) if owner is not netdev else ():
        if not end.is_up:
            return f"{end.port} is DOWN"
    if owner.port.find_gid(gid, GIDType.ROCE_V2) is None:
        return f"{owner.port} has yet to get that address back"
    if not follow_route(port, owner.eth_id):
        return f"no working links lead from {port} to {owner.port}"
    return ""
