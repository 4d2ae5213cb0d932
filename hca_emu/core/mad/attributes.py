"""Attributes of subnet and performance management."""

from .datagram import MgmtClass
from .record import Bits, Octets, Record, Reserved


class Notice(Record, mgmt_class=MgmtClass.SMP, attribute=0x02):
    """The attribute that a trap or a report carries."""

    is_generic = Bits(1)
    type = Bits(7)
    producer_type = Bits(24)
    trap_number = Bits(16)
    issuer_lid = Bits(16)
    toggle = Bits(1)
    count = Bits(15)
    details = Octets(54)


class NodeDescription(Record, mgmt_class=MgmtClass.SMP, attribute=0x10):
    """A node's name, as text padded with zeros."""

    description = Octets(64)


class NodeInfo(Record, mgmt_class=MgmtClass.SMP, attribute=0x11):
    """A node's type, GUIDs and number of ports."""

    base_version = Bits(8)
    class_version = Bits(8)
    node_type = Bits(8)
    num_ports = Bits(8)
    system_image_guid = Bits(64)
    node_guid = Bits(64)
    port_guid = Bits(64)
    partition_cap = Bits(16)
    device_id = Bits(16)
    revision = Bits(32)
    local_port_num = Bits(8)
    vendor_id = Bits(24)


class SwitchInfo(Record, mgmt_class=MgmtClass.SMP, attribute=0x12):
    """A switch's table sizes and settings."""

    linear_fdb_cap = Bits(16)
    random_fdb_cap = Bits(16)
    multicast_fdb_cap = Bits(16)
    linear_fdb_top = Bits(16)
    default_port = Bits(8)
    default_multicast_primary_port = Bits(8)
    default_multicast_other_port = Bits(8)
    life_time = Bits(5)
    port_state_change = Bits(1)
    optimized_sl_to_vl = Bits(2)
    lids_per_port = Bits(16)
    partition_enforcement_cap = Bits(16)
    inbound_enforcement_cap = Bits(1)
    outbound_enforcement_cap = Bits(1)
    filter_raw_inbound_cap = Bits(1)
    filter_raw_outbound_cap = Bits(1)
    enhanced_port0 = Bits(1)
    _1 = Reserved(11)
    multicast_fdb_top = Bits(16)


class GUIDInfo(Record, mgmt_class=MgmtClass.SMP, attribute=0x14):
    """Eight of a port's GUIDs. The modifier is the block's number."""

    guids = Octets(64)


class PortInfo(Record, mgmt_class=MgmtClass.SMP, attribute=0x15):
    """A port's addresses, state and link settings. The modifier is the port's number."""

    m_key = Bits(64)
    gid_prefix = Bits(64)
    lid = Bits(16)
    sm_lid = Bits(16)
    capability_mask = Bits(32)
    diag_code = Bits(16)
    m_key_lease_period = Bits(16)
    local_port_num = Bits(8)
    link_width_enabled = Bits(8)
    link_width_supported = Bits(8)
    link_width_active = Bits(8)
    link_speed_supported = Bits(4)
    state = Bits(4)
    phys_state = Bits(4)
    link_down_default_state = Bits(4)
    m_key_protect_bits = Bits(2)
    _1 = Reserved(3)
    lmc = Bits(3)
    link_speed_active = Bits(4)
    link_speed_enabled = Bits(4)
    neighbor_mtu = Bits(4)
    sm_sl = Bits(4)
    vl_cap = Bits(4)
    init_type = Bits(4)
    vl_high_limit = Bits(8)
    vl_arbitration_high_cap = Bits(8)
    vl_arbitration_low_cap = Bits(8)
    init_type_reply = Bits(4)
    mtu_cap = Bits(4)
    vl_stall_count = Bits(3)
    hoq_life = Bits(5)
    operational_vls = Bits(4)
    enforces_partitions_inbound = Bits(1)
    enforces_partitions_outbound = Bits(1)
    filters_raw_inbound = Bits(1)
    filters_raw_outbound = Bits(1)
    m_key_violations = Bits(16)
    pkey_violations = Bits(16)
    qkey_violations = Bits(16)
    guid_cap = Bits(8)
    client_reregister = Bits(1)
    multicast_pkey_trap_suppression = Bits(2)
    subnet_timeout = Bits(5)
    _2 = Reserved(3)
    response_time = Bits(5)
    local_phy_errors = Bits(4)
    overrun_errors = Bits(4)
    max_credit_hint = Bits(16)
    _3 = Reserved(1)
    link_speed_ext2_active = Bits(2)
    link_speed_ext2_supported = Bits(2)
    link_speed_ext2_enabled = Bits(3)
    round_trip_latency = Bits(24)
    capability_mask2 = Bits(16)
    link_speed_ext_active = Bits(4)
    link_speed_ext_supported = Bits(4)
    _4 = Reserved(3)
    link_speed_ext_enabled = Bits(5)


class PKeyTable(Record, mgmt_class=MgmtClass.SMP, attribute=0x16):
    """A block of 32 P_Keys. The modifier is the block's number."""

    pkeys = Octets(64)


class LinearForwardingTable(Record, mgmt_class=MgmtClass.SMP, attribute=0x19):
    """A switch's output port for each of 64 LIDs. The modifier is the block's number."""

    ports = Octets(64)


class MulticastForwardingTable(Record, mgmt_class=MgmtClass.SMP, attribute=0x1B):
    """A switch's mask of 16 output ports for each of 32 multicast LIDs."""

    port_masks = Octets(64)


class SMInfo(Record, mgmt_class=MgmtClass.SMP, attribute=0x20):
    """A subnet manager's GUID, priority and state."""

    guid = Bits(64)
    sm_key = Bits(64)
    activity_count = Bits(32)
    priority = Bits(4)
    state = Bits(4)


class ClassPortInfo(Record, attribute=0x01):
    """The capabilities of a general service. Each class has this attribute."""

    base_version = Bits(8)
    class_version = Bits(8)
    capability_mask = Bits(16)
    capability_mask2 = Bits(27)
    response_time = Bits(5)
    redirect_gid = Octets(16)
    redirect_traffic_class = Bits(8)
    redirect_sl = Bits(4)
    redirect_flow_label = Bits(20)
    redirect_lid = Bits(16)
    redirect_pkey = Bits(16)
    _1 = Reserved(8)
    redirect_qp = Bits(24)
    redirect_qkey = Bits(32)
    trap_gid = Octets(16)
    trap_traffic_class = Bits(8)
    trap_sl = Bits(4)
    trap_flow_label = Bits(20)
    trap_lid = Bits(16)
    trap_pkey = Bits(16)
    trap_hop_limit = Bits(8)
    trap_qp = Bits(24)
    trap_qkey = Bits(32)


class PerfClassPortInfo(ClassPortInfo, mgmt_class=MgmtClass.PERFORMANCE, attribute=0x01):
    """The ClassPortInfo of performance management."""


class PortCounters(Record, mgmt_class=MgmtClass.PERFORMANCE, attribute=0x12):
    """A port's error and traffic counters. Data is counted in units of 4 bytes."""

    _1 = Reserved(8)
    port_select = Bits(8)
    counter_select = Bits(16)
    symbol_errors = Bits(16)
    link_error_recoveries = Bits(8)
    link_downed = Bits(8)
    rcv_errors = Bits(16)
    rcv_remote_physical_errors = Bits(16)
    rcv_switch_relay_errors = Bits(16)
    xmit_discards = Bits(16)
    xmit_constraint_errors = Bits(8)
    rcv_constraint_errors = Bits(8)
    counter_select2 = Bits(8)
    local_link_integrity_errors = Bits(4)
    excessive_buffer_overruns = Bits(4)
    _2 = Reserved(16)
    vl15_dropped = Bits(16)
    xmit_data = Bits(32)
    rcv_data = Bits(32)
    xmit_packets = Bits(32)
    rcv_packets = Bits(32)
    xmit_wait = Bits(32)


class PortCountersExtended(Record, mgmt_class=MgmtClass.PERFORMANCE, attribute=0x1D):
    """A port's 64-bit traffic counters. Data is counted in units of 4 bytes."""

    _1 = Reserved(8)
    port_select = Bits(8)
    counter_select = Bits(16)
    _2 = Reserved(32)
    xmit_data = Bits(64)
    rcv_data = Bits(64)
    xmit_packets = Bits(64)
    rcv_packets = Bits(64)
    unicast_xmit_packets = Bits(64)
    unicast_rcv_packets = Bits(64)
    multicast_xmit_packets = Bits(64)
    multicast_rcv_packets = Bits(64)
