"""What HCAs and switches share: a node in the engine, and its ports."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from .._engine.enums import MTU, GIDType, PhysState, PortState
from .._engine.raw import ffi, lib
from ..errors import ExhaustedError, Refusal, check_range, require_infiniband
from ..sim import Condition, Scheduler
from .gids import GIDEntry
from .profile import LANE_SPEEDS, LINK_WIDTH_CODES

if TYPE_CHECKING:
    from .link import Link
    from .netdev import NetDevice

_WIDTHS = {code: lanes for lanes, code in LINK_WIDTH_CODES.items()}
_SPEEDS = {code: name for name, (_, code) in LANE_SPEEDS.items()}


def require_room(made: int, what: str) -> int:
    """Pass on what the engine made, which is 0 or False if its arena was full."""
    if not made:
        why = "the emulator's memory for queues and tables is full"
        raise ExhaustedError(what, why, "close objects, or ask for smaller queues")
    return made


class PortAttributes(NamedTuple):
    """A port's attributes, as in `struct ibv_port_attr`. `gid` is that of slot 0."""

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


class PortStatistics(NamedTuple):
    """A port's counters, as `perfquery` shows them. Data is in four-byte words, headers included."""

    xmit_data: int
    rcv_data: int
    xmit_packets: int
    rcv_packets: int
    unicast_xmit_packets: int
    unicast_rcv_packets: int
    multicast_xmit_packets: int
    multicast_rcv_packets: int
    link_downed: int
    rcv_errors: int
    rcv_switch_relay_errors: int
    xmit_discards: int


class Identity(NamedTuple):
    """Who a node was in the cluster that it is copied from. What is zero or empty is made up."""

    guid: int = 0
    system_guid: int = 0
    vendor_id: int = 0
    device_id: int = 0
    description: str = ""
    is_router: bool = False
    port_guids: Mapping[int, int] = {}


class NodeTable(dict[int, "Node"]):
    """`fabric.nodes`, by id. The callbacks hear of a port whose LID is read while it is 0, and of one that changes."""

    def __init__(
        self, scheduler: Scheduler, on_lid_zero: Callable[["Port"], None], on_lid_change: Callable[["Port"], None]
    ) -> None:
        self.scheduler, self.on_lid_zero, self.on_lid_change = scheduler, on_lid_zero, on_lid_change


def node_config(fields: Mapping[str, object]) -> Any:
    """A struct hca_node_config, which is quicker for a Node to copy than the fields are."""
    return ffi.new("struct hca_node_config *", fields)[0]


class Node:
    is_switch = False

    def __init__(self, table: NodeTable, model: Any, description: str, identity: Identity | None = None) -> None:
        """`model` is the struct hca_node_config that all nodes of its kind share, or a dict of its fields."""
        self.table, self.scheduler = table, table.scheduler
        self.engine = engine = table.scheduler.engine
        self.id = len(table) + 1
        struct = ffi.new("struct hca_node_config *", model)
        struct.id, struct.guid = self.id, 0x02E3_CA00_0000_0000 | self.id << 8
        struct.is_ethernet = engine.is_ethernet
        if identity is not None:
            description = identity.description or description
            for name in ("guid", "system_guid", "vendor_id", "device_id", "is_router"):
                setattr(struct, name, getattr(identity, name) or getattr(struct, name))
        struct.description = description.encode(errors="replace")[: lib.HCA_DESCRIPTION_BYTES]
        self.description = description
        self.guid: int = struct.guid
        self.system_guid: int = struct.system_guid or self.guid
        self.pkey_table_size: int = struct.pkey_table_size
        self.ref = require_room(lib.hca_node_create(engine.actor, struct), "add a node")
        for number, guid in identity.port_guids.items() if identity else ():
            lib.hca_port_set_guid(engine.actor, self.ref, number, guid)
        self.ports: dict[int, Port] = {}
        # The default SM runs lazily: this lets it bring the ports up just before their state is first read.
        self.before_use: Callable[[], None] = lambda: None
        table[self.id] = engine.node_names[self.id] = self

    def management_port(self) -> "Port":
        """Where software that runs on this node reaches the fabric.

        :meta private:
        """
        return self.ports[1]


class Port:
    """A port of an HCA or of a switch.

    Attributes:
        node: Its device or switch.
        number: Its number there.
        link: Its cable, or None.
        peer: The port at the other end of the cable, or None.
        netdev: On RoCE, the Ethernet interface of an HCA's port. Otherwise None.
    """

    netdev: "NetDevice | None" = None

    def __init__(self, node: Node, number: int) -> None:
        self.node = node
        self.number = number
        self.link: Link | None = None
        self.peer: Port | None = None
        self._changed: Condition | None = None

    def __str__(self) -> str:
        return f"port {self.number} of {self.node}"

    def __repr__(self) -> str:
        """As it stands: looking must not start a subnet manager."""
        if self.node.engine.closed:
            return f"<{self}, closed>"
        address = "Ethernet" if self.node.engine.is_ethernet else f"LID {self.raw_info.settings.lid}"
        return f"<{self}: {PortState(self.raw_info.state)}, {address}>"

    def _repr_html_(self) -> str:
        from ..render.notebook import fact_table

        return fact_table(self, {} if self.node.engine.closed else self.query()._asdict())

    @property
    def changed(self) -> Condition:
        """:meta private:"""
        self._changed = self._changed or Condition(self.node.scheduler)
        return self._changed

    def wake_waiters(self) -> None:
        """:meta private:"""
        if self._changed is not None:
            self._changed.notify_all()

    @property
    def raw_info(self) -> Any:
        """The engine's own record, as it stands.

        :meta private:
        """
        return lib.hca_port_info(self.node.engine.actor, self.node.ref, self.number)

    def _info(self) -> Any:
        self.node.before_use()
        return self.raw_info

    @property
    def state(self) -> PortState:
        """Its logical state."""
        return PortState(self._info().state)

    @property
    def lid(self) -> int:
        """Its LID. This is 0 until a subnet manager assigns one, and always on RoCE."""
        if self.netdev is not None:
            return 0
        lid: int = self._info().settings.lid
        if not lid:
            self.node.table.on_lid_zero(self)
        return lid

    @property
    def guid(self) -> int:
        """Its port GUID."""
        return int(self.raw_info.guid)

    @property
    def gid(self) -> bytes:
        """The GID in slot 0, as 16 bytes: the subnet prefix and then the GUID."""
        info = self._info()
        return int(info.settings.gid_prefix << 64 | info.guid).to_bytes(16)

    @property
    def gids(self) -> list[GIDEntry]:
        """The filled slots of its GID table. `gid` is that of slot 0."""
        return [GIDEntry(0, self.gid, GIDType.IB)] if self.netdev is None else self.netdev.gids

    def find_gid(self, gid: bytes, kind: GIDType) -> GIDEntry | None:
        """Return the entry of its GID table that has this GID and type, or None."""
        return next((entry for entry in self.gids if (entry.gid, entry.type) == (gid, kind)), None)

    @property
    def pkeys(self) -> list[int]:
        """Its P_Key table, with the empty slots as zeros."""
        self.node.before_use()
        return self.raw_pkeys

    @property
    def raw_pkeys(self) -> list[int]:
        """:meta private:"""
        table = lib.hca_port_pkeys(self.node.engine.actor, self.node.ref, self.number)
        return list(ffi.unpack(table, self.node.pkey_table_size))

    def query(self) -> PortAttributes:
        """Return its attributes, as `Context.query_port` does."""
        info = self._info()
        settings = info.settings
        return PortAttributes(
            PortState(info.state),
            PhysState(info.phys_state),
            self.lid,
            settings.lmc,
            settings.sm_lid,
            settings.sm_sl,
            settings.subnet_timeout,
            MTU(info.active_mtu),
            self.gid,
            info.bad_pkey_count,
            info.qkey_violation_count,
        )

    @property
    def width(self) -> int:
        """The lanes that it last trained to."""
        return _WIDTHS[self.raw_info.width]

    @property
    def speed(self) -> str:
        """The speed that it last trained to, such as `"EDR"`."""
        return _SPEEDS[self.raw_info.speed]

    def counters(self) -> PortStatistics:
        """Return its counts of data, packets, link losses and discards."""
        values = ffi.new("uint64_t[]", lib.HCA_COUNTERS)
        lib.hca_port_counters(self.node.engine.actor, self.node.ref, self.number, values)
        return PortStatistics._make(values)

    def clear_counters(self) -> None:
        """Set all its counters to 0."""
        lib.hca_port_clear_counters(self.node.engine.actor, self.node.ref, self.number, (1 << lib.HCA_COUNTERS) - 1)

    def set_pkeys(self, pkeys: Sequence[int]) -> None:
        """Replace the P_Key table, as a subnet manager would. The remaining slots are emptied.

        Raises:
            Refusal: There are more than the profile's `max_pkeys`, or the fabric is RoCE, which has no partitions.
        """
        what, size = f"set the P_Keys of {self}", self.node.pkey_table_size
        require_infiniband(self.node.engine, what, "partitions")
        if len(pkeys) > size:
            raise Refusal(
                what, f"{len(pkeys)} were given, and the table holds {size}", "raise max_pkeys in the profile"
            )
        table = [check_range(what, "a P_Key", pkey, 0, 0xFFFF) for pkey in pkeys]
        self.node.before_use()
        self.write_pkeys(table + [0] * (size - len(table)))
        self.node.scheduler.take_reports()

    def write_pkeys(self, table: list[int]) -> None:
        """The event waits for the next take_reports().

        :meta private:
        """
        lib.hca_port_set_pkeys(self.node.engine.actor, self.node.ref, self.number, 0, table, len(table))

    def wait_active(self, timeout: float | None = None) -> None:
        """Block until the port is ACTIVE.

        Raises:
            Timeout: It is not ACTIVE within `timeout` seconds.
        """
        self.changed.wait_for(lambda: self.state is PortState.ACTIVE, f"{self} to become ACTIVE", timeout)


# Commands for hca_emu's own devices, links and subnet managers. They check nothing, so they are not methods of the
# objects that users hold. Their events wait for the next take_reports().


def embed(node: Node, processor: Node) -> None:
    """Put a one-port HCA behind this switch's port 0."""
    lib.hca_switch_embed(node.engine.actor, node.ref, processor.ref)


def alloc_mtt(node: Node, pages: int) -> int:
    """The first of the adjacent MTT segments that now hold this many entries, or -1 if no such block is free."""
    return int(lib.hca_mtt_alloc(node.engine.actor, node.ref, pages))


def free_mtt(node: Node, segment: int, pages: int) -> None:
    lib.hca_mtt_free(node.engine.actor, node.ref, segment, pages)


def largest_free_mtt_block(node: Node) -> int:
    """In segments."""
    return 1 << int(lib.hca_mtt_free_orders(node.engine.actor, node.ref)).bit_length() >> 1


def map_iommu(node: Node, bus_address: int, address: int, length: int) -> bool:
    """Address 0 removes the mapping. False if the arena is full."""
    return bool(lib.hca_iommu_map(node.engine.actor, node.ref, bus_address, address, length))


def create_link(port: Port, peer: Port, width: int, speed: str, latency_ns: int) -> None:
    cable = [(LINK_WIDTH_CODES[width], LANE_SPEEDS[speed][1], latency_ns)]
    lib.hca_link_create(port.node.engine.actor, port.node.ref, port.number, peer.node.ref, peer.number, cable)


def write_link_state(port: Port, is_up: bool) -> None:
    lib.hca_link_set(port.node.engine.actor, port.node.ref, port.number, is_up)


def write_state(port: Port, state: int) -> None:
    lib.hca_port_set_state(port.node.engine.actor, port.node.ref, port.number, state)


def write_settings(port: Port, settings: tuple[int, ...], reregister: bool) -> None:
    """`settings` has the fields of struct hca_port_settings."""
    lib.hca_port_configure(port.node.engine.actor, port.node.ref, port.number, [settings], reregister)


def write_is_sm(port: Port, is_sm: bool) -> None:
    bits = (lib.HCA_PORT_CAP_IS_SM, 0) if is_sm else (0, lib.HCA_PORT_CAP_IS_SM)
    lib.hca_port_set_capabilities(port.node.engine.actor, port.node.ref, port.number, *bits)


def write_multicast(port: Port, mlid: int, is_member: bool) -> None:
    lib.hca_switch_set_multicast(port.node.engine.actor, port.node.ref, mlid, port.number, is_member)


def read_sma(port: Port, attribute: int, modifier: int) -> bytes:
    """What a SubnGet that came in by this port would be told."""
    data = ffi.new("uint8_t[]", lib.HCA_SMP_DATA_BYTES)
    lib.hca_sma_get(port.node.engine.actor, port.node.ref, port.number, attribute, modifier, data)
    return bytes(data)


def follow_route(port: Port, dlid: int) -> tuple[int, int, int, int] | None:
    """The MTU code, rate in Mb/s, hops and latency in ns of the forwarding tables' path. None if there is none."""
    path = lib.hca_path(port.node.engine.actor, port.node.ref, port.number, dlid)
    return (path.mtu, path.rate_mbps, path.hops, path.latency_ns) if path.arrives else None


def attach_ethernet(port: Port, eth_id: int, guid: int) -> None:
    attached = lib.hca_ethernet_attach(port.node.engine.actor, port.node.ref, port.number, eth_id, guid)
    require_room(attached, "add a port")


def write_ethernet_mtu(port: Port, active: MTU, max_payload: int) -> None:
    lib.hca_ethernet_set_mtu(port.node.engine.actor, port.node.ref, port.number, active, max_payload)


def write_gid(port: Port, entry: GIDEntry, is_present: bool) -> None:
    fields = [(entry.gid, entry.network, is_present)]
    lib.hca_ethernet_set_gid(port.node.engine.actor, port.node.ref, port.number, entry.slot, fields)
