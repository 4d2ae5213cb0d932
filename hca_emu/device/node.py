"""What HCAs and switches share: a node in the engine, and its ports."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from .._engine import ffi, lib
from .._engine.enums import MTU, PhysState, PortState
from ..errors import ExhaustedError, Refusal, check_range
from ..sim import Condition, Scheduler

if TYPE_CHECKING:
    from ..fabric import Link


def require_room(made: int, what: str) -> int:
    """Pass on what the engine made, which is 0 or False if its arena was full."""
    if not made:
        why = "the emulator's memory for queues and tables is full"
        raise ExhaustedError(what, why, "close objects, or ask for smaller queues")
    return made


class PortAttributes(NamedTuple):
    state: PortState
    phys_state: PhysState
    lid: int
    lmc: int
    sm_lid: int
    sm_sl: int
    subnet_timeout: int
    active_mtu: MTU
    gid: bytes
    bad_pkey_count: int
    qkey_violation_count: int


class Node:
    is_switch = False

    def __init__(self, scheduler: Scheduler, config: dict[str, Any]) -> None:
        self.scheduler = scheduler
        self.engine = engine = scheduler.engine
        self.id = len(engine.nodes) + 1
        self.guid = 0x02E3_CA00_0000_0000 | self.id << 8
        self.pkey_table_size: int = config["pkey_table_size"]
        struct = ffi.new("struct hca_node_config *", config | {"id": self.id, "guid": self.guid})
        self.ref = require_room(lib.hca_node_create(engine.actor, struct), "add a node")
        self.ports: dict[int, Port] = {}
        # Lets a subnet manager that nobody has mentioned bring the ports up before anyone looks.
        self.before_use: Callable[[], None] = lambda: None
        engine.nodes[self.id] = self

    @property
    def description(self) -> str:
        return str(self)

    def management_port(self) -> "Port":
        """Where software that runs on this node reaches the fabric."""
        return self.ports[1]


class Port:
    def __init__(self, node: Node, number: int) -> None:
        self.node = node
        self.number = number
        self.link: Link | None = None
        self.changed = Condition(node.scheduler)

    def __str__(self) -> str:
        return f"port {self.number} of {self.node}"

    def __repr__(self) -> str:
        """As it stands: looking must not start a subnet manager."""
        if self.node.engine.closed:
            return f"<{self}, closed>"
        return f"<{self}: {PortState(self.raw_info.state)}, LID {self.raw_info.settings.lid}>"

    def _repr_html_(self) -> str:
        from ..render.notebook import fact_table

        return fact_table(self, {} if self.node.engine.closed else self.query()._asdict())

    @property
    def raw_info(self) -> Any:
        """The engine's own record, as it stands."""
        return lib.hca_port_info(self.node.engine.actor, self.node.ref, self.number)

    def _info(self) -> Any:
        self.node.before_use()
        return self.raw_info

    @property
    def state(self) -> PortState:
        return PortState(self._info().state)

    @property
    def lid(self) -> int:
        """0 until a subnet manager assigns one."""
        return int(self._info().settings.lid)

    @property
    def guid(self) -> int:
        return int(self.raw_info.guid)

    @property
    def gid(self) -> bytes:
        info = self._info()
        return int(info.settings.gid_prefix << 64 | info.guid).to_bytes(16)

    @property
    def pkeys(self) -> list[int]:
        table = lib.hca_port_pkeys(self.node.engine.actor, self.node.ref, self.number)
        return list(table[0 : self.node.pkey_table_size])

    def query(self) -> PortAttributes:
        info = self._info()
        settings = info.settings
        return PortAttributes(
            PortState(info.state),
            PhysState(info.phys_state),
            settings.lid,
            settings.lmc,
            settings.sm_lid,
            settings.sm_sl,
            settings.subnet_timeout,
            MTU(info.active_mtu),
            self.gid,
            info.bad_pkey_count,
            info.qkey_violation_count,
        )

    def set_pkeys(self, pkeys: Sequence[int]) -> None:
        """Replace the P_Key table, as a subnet manager would. The remaining slots are emptied."""
        what, size = f"set the P_Keys of {self}", self.node.pkey_table_size
        if len(pkeys) > size:
            raise Refusal(
                what, f"{len(pkeys)} were given, and the table holds {size}", "raise max_pkeys in the profile"
            )
        table = ffi.new("uint16_t[]", size)
        table[0 : len(pkeys)] = [check_range(what, "a P_Key", pkey, 0, 0xFFFF) for pkey in pkeys]
        self.node.before_use()
        lib.hca_port_set_pkeys(self.node.engine.actor, self.node.ref, self.number, 0, table, size)
        self.node.scheduler.take_notices()

    def wait_active(self, timeout: float | None = None) -> None:
        self.changed.wait_for(lambda: self.state is PortState.ACTIVE, f"{self} to become ACTIVE", timeout)
