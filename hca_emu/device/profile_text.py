"""Write profiles as TOML, and make one from the output of `ibv_devinfo -v`."""

import json
import re
from collections.abc import Iterable, Mapping

from .profile import FORMAT, LANE_SPEEDS, LINK_WIDTH_CODES, RANGES, Profile, ProfileError, load_profile

_HEXADECIMAL = {"vendor_id", "hw_ver", "max_msg_sz", "max_mr_size", "page_size_cap"}
# Listed under the names that profiles use.
_NUMBERS = """
    vendor_id vendor_part_id hw_ver phys_port_cnt max_mtu max_pkeys gid_tbl_len local_ca_ack_delay num_comp_vectors
    max_msg_sz max_mr_size page_size_cap max_qp max_qp_wr max_sge max_qp_rd_atom max_qp_init_rd_atom max_cq max_cqe
    max_mr max_pd max_ah max_srq max_srq_wr max_srq_sge max_mcast_grp max_mcast_qp_attach max_mw
"""
# Fields of the first port, and the last that every listing has. Without them it was cut short.
_REQUIRED = ("vendor_id", "max_qp", "max_cqe", "max_mr", "max_srq", "max_pkeys", "max_mtu", "gid_tbl_len")
_FIELD = re.compile(r"^[\s>]*([a-z][\w ]*?)\s*:[ \t\xa0]*(\S.*?)?\s*$", re.IGNORECASE)
_NUMBER = re.compile(r"0x[0-9a-f]+|\d+", re.IGNORECASE)
_CAP_XRC, _CAP_FAST_REGISTRATION = 1 << 20, 1 << 21
_MELLANOX = 0x02C9
_MTHCA_PARTS = {23108: "mthca-tavor", 25208: "mthca-tavor", 25218: "mthca", 25204: "mthca-sinai"}


def to_toml(settings: Mapping[str, object], notes: Iterable[str] = ()) -> str:
    lines = [f"# {note}" for note in notes] + [f"format = {FORMAT}"]
    for key, value in settings.items():
        lines.append(f"{key} = {f'{value:#x}' if key in _HEXADECIMAL else json.dumps(value, ensure_ascii=False)}")
    return "\n".join(lines) + "\n"


def _devices(listing: str) -> dict[str, dict[str, str]]:
    """Each device's fields. Where ports repeat a field, the first port's stands."""
    devices: dict[str, dict[str, str]] = {}
    fields: dict[str, str] = {}
    for line in listing.splitlines():
        if "odp_support" in line.lower():
            fields["odp"] = ""
        elif len(line) < 200 and (match := _FIELD.match(line)):
            key, value = match[1].lower(), (match[2] or "").lower()
            if key == "hca_id":
                fields = devices.setdefault(value, {})
            fields.setdefault(key, value)
    return devices


def _number(fields: Mapping[str, str], key: str) -> int:
    match = _NUMBER.match(fields.get(key, "0"))
    if match is None:
        raise ProfileError(f"{key} is {fields[key]!r} in the listing, which is not a number")
    return int(match[0], 16 if "x" in match[0] else 10)


def _family(fields: Mapping[str, str]) -> str:
    vendor, part = _number(fields, "vendor_id"), _number(fields, "vendor_part_id")
    if vendor == _MELLANOX:
        return _MTHCA_PARTS.get(part, "mlx5" if 4113 <= part < 25000 or part > 40000 else "mlx4")
    return "ehca" if vendor == load_profile("ehca").vendor_id else "generic"


def _features(fields: Mapping[str, str]) -> dict[str, object]:
    flags = _number(fields, "device_cap_flags")
    features: dict[str, object] = {
        "atomics": "none" not in fields.get("atomic_cap", "none"),
        "xrc": bool(flags & _CAP_XRC),
        "odp": "odp" in fields,
        "timestamps": "completion timestamp_mask" in fields,
    }
    if not flags & _CAP_FAST_REGISTRATION:
        features["max_fast_reg_pages"] = 0
    if (width := _number(fields, "active_width")) in LINK_WIDTH_CODES:
        features["link_width"] = width
    for speed, (_, code) in LANE_SPEEDS.items():
        if fields.get("active_speed", "").endswith(f"({code})"):
            features["lane_speed"] = speed
    return features


def from_devinfo(listing: str, device: str | None = None) -> str:
    """The TOML of a profile with that card's limits. What a listing cannot show comes from the nearest built-in."""
    devices = _devices(listing)
    if not devices:
        raise ProfileError("this is not the output of `ibv_devinfo -v`: it has no hca_id line")
    name = next(iter(devices)) if device is None and len(devices) == 1 else (device or "").lower()
    if name not in devices:
        raise ProfileError(f"the listing has {', '.join(devices)}: choose one with --device")
    fields = devices[name]
    if missing := [key for key in _REQUIRED if key not in fields]:
        raise ProfileError(f"the listing of {name} lacks {', '.join(missing)}: give all the output of `ibv_devinfo -v`")
    fields["max_dm_size"] = fields.get("maximum available device memory", "0")
    settings: dict[str, object] = {"description": f"Made from the ibv_devinfo listing of {name}"}
    if "fw_ver" in fields:
        settings["fw_ver"] = fields["fw_ver"]
    is_roce = "ethernet" in fields.get("link_layer", "")
    notes = ["The port is Ethernet: use this profile with --link roce."] * is_roce
    for key in (key for key in (*_NUMBERS.split(), "max_dm_size") if key in fields):
        listed, (lowest, highest) = _number(fields, key), RANGES[key]
        settings[key] = min(max(listed, lowest), highest)
        if settings[key] != listed:
            notes.append(f"The card's {key} is {listed}; the emulator takes {lowest} to {highest}.")
    if is_roce:
        settings["roce_gid_tbl_len"] = settings["gid_tbl_len"]
    family = _family(fields)
    profile = load_profile(family, **settings, **_features(fields))
    changed = {
        key: new for key, new, old in zip(Profile._fields, profile, load_profile(family), strict=True) if new != old
    }
    return to_toml({"extends": family, **changed}, notes)
