"""The structs of rdma/rdma_user_cm.h. A command's `response` is where its answer goes."""

import ctypes
from ctypes import c_int32 as s32
from ctypes import c_uint8 as u8
from ctypes import c_uint16 as u16
from ctypes import c_uint32 as u32
from ctypes import c_uint64 as u64
from typing import Any

be16, be32, be64 = (kind.__ctype_be__ for kind in (u16, u32, u64))
GID, SOCKADDR_IN6, SOCKADDR_STORAGE, PRIVATE_DATA = u8 * 16, u32 * 7, u64 * 16, u8 * 256

PATH_FLAGS = 0b101011  # GMP, primary, and for both directions


def _struct(*runs: tuple[Any, str], **absent: int | None) -> Any:
    """From runs of fields that share a type. `absent` gives values to fields that only a command's newer form has."""
    fields = [(name, kind) for kind, names in runs for name in names.split()]
    return type("Struct", (ctypes.Structure,), {"_fields_": fields, **absent})


def filled(kind: Any, data: bytes) -> Any:
    """A struct or an array that begins with `data`. Older libraries send shorter structs."""
    return kind.from_buffer_copy(data.ljust(ctypes.sizeof(kind), b"\0"))


# Parts

AHAttr = _struct(
    (GID, "dgid"),
    (u32, "flow_label"),
    (u8, "sgid_index hop_limit traffic_class reserved"),
    (u16, "dlid"),
    (u8, "sl src_path_bits static_rate is_global port_num"),
)
ConnParam = _struct(
    (u32, "qp_num qkey"),
    (PRIVATE_DATA, "private_data"),
    (u8, "private_data_len srq responder_resources initiator_depth flow_control retry_count rnr_retry_count valid"),
)
UDParam = _struct(
    (u32, "qp_num qkey"),
    (AHAttr, "ah_attr"),
    (PRIVATE_DATA, "private_data"),
    (u8, "private_data_len"),
    (u8 * 7, "reserved"),
)
PathData = _struct((u32, "flags reserved"), (u8 * 64, "record"))
UserPath = _struct(
    (GID, "dgid sgid"),
    (be16, "dlid slid"),
    (u32, "raw_traffic"),
    (be32, "flow_label"),
    (u32, "reversible mtu"),
    (be16, "pkey"),
    (u8, "hop_limit traffic_class num_paths sl mtu_selector rate_selector rate packet_life_selector packet_life"),
    (u8, "preference"),
)
SockaddrIn = _struct((u16, "family"), (be16, "port"), (u8 * 4, "address"), (u8 * 8, "zero"))
SockaddrIn6 = _struct((u16, "family"), (be16, "port"), (be32, "flow"), (GID, "address"), (u32, "scope"))
SockaddrIB = _struct(
    (u16, "family"), (be16, "pkey"), (be32, "flow"), (GID, "address"), (be64, "sid sid_mask"), (u64, "scope")
)

# Commands

Header = _struct((u32, "command"), (u16, "in_size out_size"))
CreateId = _struct((u64, "uid response"), (u16, "port_space"), (u8, "qp_type"))
Request = _struct((u64, "response"), (u32, "id option"))
Order = _struct((u32, "id value"))
BindIP = _struct((u64, "response"), (SOCKADDR_IN6, "address"), (u32, "id"), size=None)
Bind = _struct((u32, "id"), (u16, "size reserved"), (SOCKADDR_STORAGE, "address"))
ResolveIP = _struct(
    (SOCKADDR_IN6, "source destination"), (u32, "id timeout_ms"), source_size=None, destination_size=None
)
ResolveAddr = _struct(
    (u32, "id timeout_ms"),
    (u16, "source_size destination_size"),
    (u32, "reserved"),
    (SOCKADDR_STORAGE, "source destination"),
)
Connect = _struct((ConnParam, "param"), (u32, "id"))
Accept = _struct((u64, "uid"), (ConnParam, "param"), (u32, "id"))
Reject = _struct((u32, "id"), (u8, "private_data_len reason"), (u16, "reserved"), (PRIVATE_DATA, "private_data"))
SetOption = _struct((u64, "address"), (u32, "id level name size"))
JoinIP = _struct((u64, "response uid"), (SOCKADDR_IN6, "address"), (u32, "id"), size=None, flags=0)
Join = _struct((u64, "response uid"), (u32, "id"), (u16, "size flags"), (SOCKADDR_STORAGE, "address"))

# Answers, without the fields at their ends that the library can do without

Number = u32
Event = _struct((u64, "uid"), (u32, "id event"), (s32, "status"), (u8 * ctypes.sizeof(UDParam), "param"))
Addresses = _struct(
    (be64, "node_guid"),
    (u8, "port_num reserved"),
    (be16, "pkey"),
    (u16, "source_size destination_size"),
    (SOCKADDR_STORAGE, "source destination"),
)
Paths = _struct((u32, "count reserved"))
Route = _struct(
    (be64, "node_guid"),
    (UserPath, "path alternate"),
    (SOCKADDR_IN6, "source destination"),
    (u32, "path_count"),
    (u8, "port_num"),
)
QPAttr = _struct(
    (u32, "mask state cur_state path_mtu path_mig_state qkey rq_psn sq_psn dest_qp_num access"),
    (AHAttr, "av alt_av"),
    (u32 * 5, "cap"),
    (u16, "pkey_index alt_pkey_index"),
    (u8, "en_sqd_async_notify sq_draining max_rd_atomic max_dest_rd_atomic min_rnr_timer port_num timeout retry_cnt"),
    (u8, "rnr_retry alt_port_num alt_timeout"),
    (u8 * 5, "reserved"),
)
