"""Bring two QPs to RTS, doing the exchange that real programs do over a side channel."""

import errno
import functools
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from .._engine.enums import MTU, Access, PortState, QPState, QPType
from .._engine.rules import WAY_UP
from ..device import Port
from ..errors import Refusal
from ..verbs import AddressVector, BaseQP, QPChanges, transition_keywords

if TYPE_CHECKING:
    from .fabric import Fabric

DEFAULT_QKEY = 0x11111111
_GSI_QKEY = 0x80010000
PEER_TYPES = {QPType.XRC_SEND: QPType.XRC_RECV, QPType.XRC_RECV: QPType.XRC_SEND}
_REMOTE_ACCESS = int(Access.REMOTE_WRITE | Access.REMOTE_READ | Access.REMOTE_ATOMIC)
_SET_BY_CONNECT = {"state", "cur_state", "dest_qp_num", "av"}


@functools.cache
def _ladder(qp_type: QPType) -> list[tuple[QPState, list[str], list[str]]]:
    """Each state on the way up, with the attributes that the move to it needs and accepts."""
    return [(end, *rule) for start, end in pairwise(WAY_UP) if (rule := transition_keywords(qp_type, start, end))]


def _port_of(qp: BaseQP, overrides: QPChanges) -> Port:
    chosen = qp.query_struct().port_num if qp.state is QPState.INIT or qp.type <= QPType.GSI else 1
    return qp.device.port(overrides.get("port_num", chosen))


def _check(what: str, fabric: "Fabric", qp: BaseQP, peer: BaseQP, overrides: QPChanges) -> None:
    for end in (qp, peer):
        if not isinstance(end, BaseQP):
            raise TypeError(f"cannot connect: expected a QP, not {type(end).__name__}")
        end.require_open(what)
        if end.engine is not fabric.engine:
            raise Refusal(what, f"{end} belongs to another fabric")
        if end.state not in (QPState.RESET, QPState.INIT):
            raise Refusal(what, f"{end} at {end.device} is in {end.state}", "move it to RESET first")
    if peer.type is not PEER_TYPES.get(qp.type, qp.type):
        raise Refusal(what, "their types do not match", "connect QPs of one type, or XRC_SEND to XRC_RECV")
    taken = {name for end in (qp, peer) for _, needs, accepts in _ladder(end.type) for name in needs + accepts}
    if unusable := [name for name in overrides if name not in taken or name in _SET_BY_CONNECT]:
        raise Refusal(what, f"connect cannot set {', '.join(unusable)} on these QPs", "leave it out, or use modify")


def _await_port(what: str, fabric: "Fabric", port: Port) -> None:
    if port.state is not PortState.ACTIVE:
        if port.state is PortState.DOWN or not fabric.network.on_its_way:
            fix = "bring its link up" if port.state is PortState.DOWN else "call fabric.sm.start()"
            raise Refusal(what, f"{port} is {port.state}, and nothing will activate it", fix, errno=errno.ENETDOWN)
        port.wait_active()
    if port.netdev:
        port.netdev.wait_configured()


def _attributes(qp: BaseQP, port: Port, peer: BaseQP, peer_port: Port, overrides: QPChanges) -> dict[str, Any]:
    mine, theirs = qp.device.profile, peer.device.profile
    psn = overrides.get("sq_psn", overrides.get("rq_psn", 0))
    return {
        "pkey_index": 0,
        "port_num": port.number,
        "access": _REMOTE_ACCESS,
        "qkey": {QPType.SMI: 0, QPType.GSI: _GSI_QKEY}.get(qp.type, DEFAULT_QKEY),
        "av": AddressVector.between(port, peer_port),
        "path_mtu": MTU(min(port.raw_info.active_mtu, peer_port.raw_info.active_mtu)),
        "dest_qp_num": peer.qp_num,
        "rq_psn": psn,
        "sq_psn": psn,
        "max_dest_rd_atomic": mine.max_qp_rd_atom,
        "max_rd_atomic": min(mine.max_qp_init_rd_atom, overrides.get("max_dest_rd_atomic", theirs.max_qp_rd_atom)),
        "min_rnr_timer": 12,
        "timeout": 14,
        "retry_cnt": 7,
        "rnr_retry": 7,
        **overrides,
    }


def _climb(qp: BaseQP, attributes: dict[str, Any], overrides: QPChanges) -> None:
    already_in_init = qp.state is QPState.INIT
    ladder = _ladder(qp.type)
    optional = [name for name in overrides if not any(name in needs for _, needs, _ in ladder)]
    for state, needs, accepts in ladder:
        names = needs + [name for name in optional if name in accepts]
        if state is QPState.INIT and already_in_init:
            names = [name for name in names if name in overrides]
        qp.modify(state=state, **{name: attributes[name] for name in names})


def connect(fabric: "Fabric", qp: BaseQP, peer: BaseQP, overrides: QPChanges) -> None:
    what = f"connect {qp} to {peer}"
    _check(what, fabric, qp, peer, overrides)
    ports = _port_of(qp, overrides), _port_of(peer, overrides)
    for port in ports:
        _await_port(what, fabric, port)
    ends = {qp: (qp, ports[0], peer, ports[1]), peer: (peer, ports[1], qp, ports[0])}
    before = {end: end.state for end in ends}
    try:
        for end, path in ends.items():
            _climb(end, _attributes(*path, overrides), overrides)
    except Refusal as refusal:
        moved = [end for end in ends if not end.device.failed and end.state is not before[end]]
        for end in moved:
            end.modify(state=QPState.RESET)
        refusal.note = " and ".join(f"{end} is in RESET" for end in moved)
        raise
