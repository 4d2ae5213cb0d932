"""A device and its ports, as the fields of libibverbs' structs."""

import enum

from ..._engine import PORT_CAPABILITIES_2
from ..._engine.enums import MTU_BY_BYTES
from ...device import Profile
from ...device.profile import LANE_SPEEDS
from ...verbs import Context
from ..schema import Reply
from ..session import Session, handles


class _DeviceFlag(enum.IntEnum):
    BAD_PKEY_CNTR = 1 << 1
    BAD_QKEY_CNTR = 1 << 2
    CURR_QP_STATE_MOD = 1 << 7
    PORT_ACTIVE_EVENT = 1 << 10
    SYS_IMAGE_GUID = 1 << 11
    RC_RNR_NAK_GEN = 1 << 12
    MEM_WINDOW = 1 << 17
    XRC = 1 << 20
    MEM_MGT_EXTENSIONS = 1 << 21
    MEM_WINDOW_TYPE_2B = 1 << 24


_ODP_SEND, _ODP_RECV, _ODP_WRITE, _ODP_READ, _ODP_ATOMIC, _ODP_SRQ_RECV = (1 << bit for bit in range(6))
_ODP_WITH_IMPLICIT = 0b11
_ATOMIC_HCA = 1
_CLOCK_KHZ = 1_000_000  # timestamps are in nanoseconds
_ONE_DATA_VL = 1
_INFINIBAND, _ETHERNET = 1, 2
_GRH_REQUIRED = 1

_AS_IN_THE_PROFILE = (
    *("vendor_id", "vendor_part_id", "hw_ver", "phys_port_cnt", "local_ca_ack_delay", "max_pkeys", "page_size_cap"),
    *("max_qp", "max_qp_wr", "max_sge", "max_qp_rd_atom", "max_qp_init_rd_atom", "max_cq", "max_cqe"),
    *("max_mr", "max_mr_size", "max_pd", "max_ah", "max_mw"),
    *("max_srq", "max_srq_wr", "max_srq_sge", "max_mcast_grp", "max_mcast_qp_attach"),
)
_INT_MAX = 2**31 - 1


def _device_flags(profile: Profile) -> int:
    optional = {
        _DeviceFlag.MEM_WINDOW: profile.max_mw,
        _DeviceFlag.MEM_WINDOW_TYPE_2B: profile.max_mw,
        _DeviceFlag.XRC: profile.xrc,
        _DeviceFlag.MEM_MGT_EXTENSIONS: profile.max_fast_reg_pages,
    }
    return sum(flag for flag in _DeviceFlag if optional.get(flag, True))


def _odp_caps(profile: Profile) -> dict[str, int]:
    messages = _ODP_SEND | _ODP_RECV | _ODP_SRQ_RECV
    reliable = messages | _ODP_WRITE | _ODP_READ | (_ODP_ATOMIC if profile.atomics else 0)
    caps = {
        "general_caps": _ODP_WITH_IMPLICIT,
        "rc_odp_caps": reliable,
        "uc_odp_caps": messages | _ODP_WRITE,
        "ud_odp_caps": messages,
        "xrc_odp_caps": reliable & ~_ODP_RECV if profile.xrc else 0,
    }
    return caps if profile.odp else dict.fromkeys(caps, 0)


@handles
def query_device(session: Session, context: Context) -> Reply:
    profile = context.query_device()
    attr = {name: getattr(profile, name) for name in _AS_IN_THE_PROFILE} | {
        "fw_ver": profile.fw_ver.encode()[:63],
        "node_guid": context.device.guid,
        "sys_image_guid": context.device.system_guid,
        "device_cap_flags": _device_flags(profile),
        "max_sge_rd": profile.max_sge,
        "max_res_rd_atom": min(profile.max_qp * profile.max_qp_rd_atom, _INT_MAX),
        "max_total_mcast_qp_attach": min(profile.max_mcast_grp * profile.max_mcast_qp_attach, _INT_MAX),
        "atomic_cap": _ATOMIC_HCA if profile.atomics else 0,
    }
    mask, khz = (2**63 - 1, _CLOCK_KHZ) if profile.timestamps else (0, 0)
    clock = {"completion_timestamp_mask": mask, "hca_core_clock": khz}
    return Reply({"attr": attr, "max_dm_size": profile.max_dm_size, **clock, **_odp_caps(profile)})


@handles
def query_port(session: Session, context: Context, port_num: int) -> Reply:
    port, device = context.query_port(port_num), context.device
    info, is_roce = device.ports[port_num].raw_info, device.ports[port_num].netdev is not None
    same = ("state", "phys_state", "active_mtu", "lid", "lmc", "sm_lid", "sm_sl", "subnet_timeout")
    attr = {name: getattr(port, name) for name in same} | {
        "bad_pkey_cntr": port.bad_pkey_count,
        "qkey_viol_cntr": port.qkey_violation_count,
        "max_mtu": MTU_BY_BYTES[device.profile.max_mtu],
        "max_msg_sz": device.profile.max_msg_sz,
        "gid_tbl_len": device.profile.gid_tbl_len,
        "pkey_tbl_len": device.profile.max_pkeys,
        "port_cap_flags": info.capabilities,
        "port_cap_flags2": 0 if is_roce else PORT_CAPABILITIES_2,
        "max_vl_num": _ONE_DATA_VL,
        "active_width": info.width,
        "active_speed": min(info.speed, LANE_SPEEDS["NDR"][1]),  # XDR's code does not fit in its byte
        "active_speed_ex": info.speed,
        "link_layer": _ETHERNET if is_roce else _INFINIBAND,
        "flags": _GRH_REQUIRED if is_roce else 0,
    }
    return Reply({"attr": attr, "rate_mbps": info.rate_mbps})


@handles
def query_gid(session: Session, context: Context, port_num: int, index: int) -> Reply:
    gid, netdev = context.query_gid(port_num, index), context.device.ports[port_num].netdev
    if netdev and (entry := netdev.gid_in(index)):
        return Reply({"gid": gid, "gid_type": entry.type, "ndev_ifindex": netdev.ifindex})
    return Reply({"gid": gid, "gid_type": 0, "ndev_ifindex": 0})


@handles
def query_pkey(session: Session, context: Context, port_num: int, index: int) -> Reply:
    return Reply({"pkey": context.query_pkey(port_num, index)})
