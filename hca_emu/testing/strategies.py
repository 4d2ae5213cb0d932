"""Hypothesis strategies. All that they give is valid, and shrinks towards the plain and the small."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from hypothesis import strategies as st

from .._engine.enums import MTU, MTU_BY_BYTES, Opcode, QPState, QPType
from ..device import Profile, load_profile
from ..fabric.topology import Topology
from ..faults.names import CREATING_VERBS
from ..verbs import MemoryRegion, SendWR, transition_keywords

_LAST_PSN = 2**24 - 1
_ATOMIC_BYTES = 8
_SENDS = (Opcode.SEND, Opcode.SEND_WITH_IMM)
_WRITES = (Opcode.RDMA_WRITE, Opcode.RDMA_WRITE_WITH_IMM)
_ATOMICS = (Opcode.ATOMIC_FETCH_AND_ADD, Opcode.ATOMIC_CMP_AND_SWP)
_OPCODES = {QPType.UC: (*_SENDS, *_WRITES), QPType.RC: (*_SENDS, *_WRITES, Opcode.RDMA_READ, *_ATOMICS)}


def qp_attributes(qp_type: QPType = QPType.RC, profile: str | Profile = "generic") -> st.SearchStrategy[dict[str, Any]]:
    """Draw keywords for `fabric.connect`. A connection made with them works on a fabric that loses nothing.

    Args:
        qp_type: Only attributes that this type needs are drawn.
        profile: The device whose limits they keep to.
    """
    limits = load_profile(profile)
    choices: dict[str, st.SearchStrategy[Any]] = {
        "path_mtu": st.sampled_from([mtu for mtu in reversed(MTU) if mtu <= MTU_BY_BYTES[limits.max_mtu]]),
        "sq_psn": st.integers(0, _LAST_PSN) | st.integers(_LAST_PSN - 16, _LAST_PSN),
        "qkey": st.integers(0, 2**31 - 1),
        "timeout": st.integers(10, 20),
        "retry_cnt": st.sampled_from(range(7, -1, -1)),
        "rnr_retry": st.sampled_from(range(7, -1, -1)),
        "min_rnr_timer": st.integers(0, 31),
        "max_dest_rd_atomic": st.integers(1, limits.max_qp_rd_atom),
    }
    moves = ((QPState.RESET, QPState.INIT), (QPState.INIT, QPState.RTR), (QPState.RTR, QPState.RTS))
    needed = {name for move in moves if (rule := transition_keywords(qp_type, *move)) for name in rule[0]}
    return st.fixed_dictionaries({name: choice for name, choice in choices.items() if name in needed})


class Request(NamedTuple):
    """A work request that is not yet tied to any memory."""

    opcode: Opcode
    length: int
    local_offset: int
    remote_offset: int
    signaled: bool = True
    fence: bool = False
    imm: int = 0
    compare_add: int = 0
    swap: int = 0

    @property
    def needs_receive(self) -> bool:
        """Whether the peer must have posted a receive for it."""
        return self.opcode in (*_SENDS, Opcode.RDMA_WRITE_WITH_IMM)

    def between(self, local: MemoryRegion, remote: MemoryRegion, wr_id: int = 0) -> SendWR:
        """Tie it to memory, for `QueuePair.post`.

        Args:
            local: The sender's region.
            remote: The peer's region, which a SEND does not use.
            wr_id: What its completion will carry.
        """
        data = local[self.local_offset : self.local_offset + self.length] if self.length else None
        target = None if self.opcode in _SENDS else remote.remote(self.remote_offset)
        return SendWR(
            self.opcode, data, wr_id, target, self.signaled, False, self.fence, self.imm, self.compare_add, self.swap
        )


@st.composite
def work_requests(
    draw: st.DrawFn, qp_type: QPType = QPType.RC, *, size: int = 8192, opcodes: Sequence[Opcode] | None = None
) -> Request:
    """Draw a `Request` for a connected QP.

    Args:
        qp_type: RC or UC.
        size: It stays within two regions of this many bytes, at least 8.
        opcodes: By default the SENDs and WRITEs and, for RC, READ and the atomics.

    Raises:
        ValueError: The type or the size is not one of those.
    """
    if qp_type not in _OPCODES or size < _ATOMIC_BYTES:
        raise ValueError(f"work_requests needs an RC or UC QP and at least 8 bytes, not {qp_type} and {size}")
    opcode = draw(st.sampled_from(opcodes or _OPCODES[qp_type]))
    is_atomic = opcode in _ATOMICS
    near_an_mtu = st.sampled_from([min(size, mtu + step) for mtu in MTU_BY_BYTES for step in (-1, 0, 1)])
    length = _ATOMIC_BYTES if is_atomic else draw(st.integers(0, size) | near_an_mtu)
    alignment = _ATOMIC_BYTES if is_atomic else 1
    offsets = st.integers(0, (size - max(length, 1)) // alignment).map(lambda slot: slot * alignment)
    operand = st.integers(0, 2**64 - 1) if is_atomic else st.just(0)
    return Request(
        opcode,
        length,
        draw(offsets),
        draw(offsets),
        signaled=not draw(st.booleans()),
        fence=qp_type is QPType.RC and draw(st.booleans()),
        imm=draw(st.integers(0, 2**32 - 1)) if opcode in (Opcode.SEND_WITH_IMM, Opcode.RDMA_WRITE_WITH_IMM) else 0,
        compare_add=draw(operand),
        swap=draw(operand) if opcode is Opcode.ATOMIC_CMP_AND_SWP else 0,
    )


def topologies(max_hosts: int = 16) -> st.SearchStrategy[Topology]:
    """Draw a topology for `fabric.add_topology`: 2 to `max_hosts` hosts, back to back, in a star or a fat tree."""
    hosts = st.integers(2, max_hosts)
    trees = st.builds(Topology.fat_tree, hosts, st.sampled_from((8, 6, 4)))
    return st.builds(Topology.star, hosts) | st.builds(Topology.back_to_back) | trees


def fault_plans(
    hosts: Sequence[str], *, survivable: bool = True, within: float = 1e-3, max_faults: int = 3
) -> st.SearchStrategy[list[str]]:
    """Draw a list of lines for `fabric.faults.add`, none of which has to fire.

    Args:
        hosts: The names of the hosts that they may hit.
        survivable: Only lose, corrupt, delay or repeat a packet, or flap a link briefly, which the defaults of
            `fabric.connect` ride out. Otherwise also fail calls and completions, cut links and kill devices.
        within: Faults with a start time begin within this many seconds.
        max_faults: The most in one list.
    """
    host, nth = st.sampled_from(hosts), st.integers(1, 10)
    start = st.integers(0, round(within * 1e6)).map("at={}us".format)
    mistreatment = st.sampled_from(("drop", "corrupt", "duplicate", "delay 10us", "delay 5ms"))
    faults = [
        st.builds("{} src={} nth={}".format, mistreatment, host, nth),
        st.builds("flap {} {}ms {}".format, host, st.integers(1, 50), start),
    ]
    if not survivable:
        faults += [
            st.builds("fail {} host={} nth={}".format, st.sampled_from(CREATING_VERBS), host, st.integers(1, 3)),
            st.builds("fail_send RETRY_EXC_ERR src={} nth={}".format, host, nth),
            st.builds("flap {} {}".format, host, start),
            st.builds("kill {} {}".format, host, start),
        ]
    return st.lists(st.one_of(faults).map("{} optional".format), max_size=max_faults)
