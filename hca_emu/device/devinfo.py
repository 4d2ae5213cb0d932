"""Make a profile from the output of `ibv_devinfo -v`."""

import re
import unicodedata

from .profile import LANE_SPEEDS, LINK_WIDTH_CODES, RANGES, Profile, ProfileError, load_profile
from .profile_text import to_toml

MAX_LISTING_BYTES = 4 << 20

# Listed under the names that profiles use.
_NUMBERS = """
    vendor_id vendor_part_id hw_ver phys_port_cnt max_mtu max_pkeys gid_tbl_len local_ca_ack_delay num_comp_vectors
    max_msg_sz max_mr_size page_size_cap max_qp max_qp_wr max_sge max_qp_rd_atom max_qp_init_rd_atom max_cq max_cqe
    max_mr max_pd max_ah max_srq max_srq_wr max_srq_sge max_mcast_grp max_mcast_qp_attach max_mw
"""
# Every version prints these, and the last is near the end. Without them the listing was cut short.
_REQUIRED = """
    vendor_id vendor_part_id max_qp max_cqe max_mr max_srq max_pkeys device_cap_flags atomic_cap max_mtu gid_tbl_len
    active_width active_speed
"""
_DEVICE_MEMORY = "maximum available device memory"
_USED = {*_NUMBERS.split(), *_REQUIRED.split(), _DEVICE_MEMORY, "fw_ver", "link_layer"}
_NUMBER = re.compile(r"(0x[0-9a-f]{1,16}|[0-9]{1,20}) ?(?:bytes|\([0-9]+\))?")
_CODE = re.compile(r"[^():]*\(([0-9]{1,10})\)")
_CODED_SETTINGS: dict[str, tuple[str, dict[int, object]]] = {
    "active_width": ("link_width", {code: width for width, code in LINK_WIDTH_CODES.items()}),
    "active_speed": ("lane_speed", {code: speed for speed, (_, code) in LANE_SPEEDS.items()}),
}
_CAP_XRC, _CAP_FAST_REGISTRATION = 1 << 20, 1 << 21
_MELLANOX = 0x02C9
_MTHCA_PARTS = {23108: "mthca-tavor", 25208: "mthca-tavor", 25218: "mthca", 25204: "mthca-sinai"}

_Fields = dict[str, str]
_Device = dict[str, _Fields]  # by port number, with the device's own fields under ""


def from_devinfo(listing: str, device: str | None = None) -> str:
    """The TOML of a profile with that card's limits. What a listing cannot show comes from the nearest built-in."""
    devices = _devices(listing)
    if not devices:
        raise ProfileError("this is not the output of `ibv_devinfo -v`: it has no hca_id line")
    name = next(iter(devices)) if device is None and len(devices) == 1 else (device or "").lower()
    if name not in devices:
        raise ProfileError(f"the listing has {', '.join(devices)}: choose one with --device")
    fields = _with_best_port(devices[name])
    if missing := [key for key in _REQUIRED.split() if key not in fields]:
        raise ProfileError(f"the listing of {name} lacks {', '.join(missing)}: give all the output of `ibv_devinfo -v`")

    family, notes = _family(fields), list[str]()
    settings = {"description": f"Made from the ibv_devinfo listing of {name}", **_limits(fields, notes)}
    settings |= _link(fields, notes) | _features(fields)
    if "fw_ver" in fields:
        settings["fw_ver"] = fields["fw_ver"]
    if _is_roce(fields):
        settings["roce_gid_tbl_len"] = settings["gid_tbl_len"]
        notes.insert(0, "The port is Ethernet: use this profile with --link roce.")
    if "iwarp" in fields.get("transport", ""):
        notes.append("The card is iWARP, which is not emulated: this profile has only its limits.")
    if absent := [key for key in (*_NUMBERS.split(), "fw_ver") if key not in fields]:
        notes.append(f"The listing lacks these, so they are {family}'s: {', '.join(absent)}.")
    values = zip(Profile._fields, load_profile(family, **settings), load_profile(family), strict=True)
    return to_toml({"extends": family, **{key: new for key, new, old in values if new != old}}, notes)


def _devices(listing: str) -> dict[str, _Device]:
    devices: dict[str, _Device] = {}
    device: _Device = {}
    fields: _Fields = {}
    for number, line in enumerate(listing.splitlines(), 1):
        key, colon, value = (part.strip() for part in _plain(line).partition(":"))
        if key == "hca_id":
            device = devices.setdefault(value, {})
            fields = device.setdefault("", {})
        elif key == "port":
            fields = device.setdefault(value, {})
        elif "odp_support" in key + value:
            fields["odp"] = ""
        elif key.endswith("timestamp_mask") and colon:
            fields["timestamps"] = ""
        elif colon:
            if _DEVICE_MEMORY.endswith(key) and key.endswith("memory"):  # mail may have wrapped the line
                key = _DEVICE_MEMORY
            if fields.setdefault(key, value) != value and key in _USED:
                why = f"line {number} gives {key} as {value!r}, and an earlier line as {fields[key]!r}"
                raise ProfileError(f"{why}: give the listing of one host")
    return devices


def _plain(line: str) -> str:
    """Without what mail and web pages add: quote marks, other kinds of space and invisible characters."""
    if not line.isascii():
        line = "".join(c for c in unicodedata.normalize("NFKC", line) if unicodedata.category(c) != "Cf")
    return " ".join(line.lower().split()).lstrip(">| ")


def _with_best_port(device: _Device) -> _Fields:
    """A port that is down has not trained, so its width and speed say little."""
    ports = [fields for number, fields in device.items() if number]
    return device[""] | min(ports, key=_is_down, default={})


def _is_down(fields: _Fields) -> bool:
    return "port_down" in fields.get("state", "")


def _unknown(fields: _Fields, key: str, expected: str) -> ProfileError:
    return ProfileError(f"{key} is {fields[key][:80]!r} in the listing, which is not {expected}")


def _number(fields: _Fields, key: str) -> int:
    if not (match := _NUMBER.fullmatch(fields.get(key, "0"))):
        raise _unknown(fields, key, "a number")
    return int(match[1], 16 if "x" in match[1] else 10)


def _family(fields: _Fields) -> str:
    vendor, part = _number(fields, "vendor_id"), _number(fields, "vendor_part_id")
    if vendor == _MELLANOX:
        return _MTHCA_PARTS.get(part, "mlx5" if 4113 <= part < 25000 or part > 40000 else "mlx4")
    return "ehca" if vendor == load_profile("ehca").vendor_id else "generic"


def _limits(fields: _Fields, notes: list[str]) -> dict[str, object]:
    listed = {key: _number(fields, key) for key in _NUMBERS.split() if key in fields}
    listed["max_dm_size"] = _number(fields, _DEVICE_MEMORY)  # a card that has none prints no such line
    limits: dict[str, object] = {}
    for key, value in listed.items():
        lowest, highest = RANGES[key]
        limits[key] = min(max(value, lowest), highest)
        if limits[key] != value:
            notes.append(f"The card's {key} is {value}; the emulator takes {lowest} to {highest}.")
    return limits


def _link(fields: _Fields, notes: list[str]) -> dict[str, object]:
    """By the codes in brackets: QDR and FDR10 print alike, and old versions have no words for new speeds."""
    settings = {}
    for key, (setting, by_code) in _CODED_SETTINGS.items():
        code = int(match[1]) if (match := _CODE.fullmatch(fields[key])) else None
        if code in by_code:
            settings[setting] = by_code[code]
        elif code == 0:
            notes.append(f"The port reports no {key}, so {setting} is the built-in profile's.")
        else:
            known = ", ".join(f"{value} ({code})" for code, value in by_code.items())
            raise _unknown(fields, key, f"one of {known}")
    if _is_down(fields):
        notes.append("The port was down, so link_width and lane_speed may be below what it runs at.")
    return settings


def _is_roce(fields: _Fields) -> bool:
    link_layer = fields.get("link_layer", "ib")  # versions from before RoCE print none
    if link_layer not in ("ib", "infiniband", "unspecified", "ethernet"):
        raise _unknown(fields, "link_layer", "InfiniBand or Ethernet")
    return link_layer == "ethernet"


def _features(fields: _Fields) -> dict[str, object]:
    if not (atomics := re.match(r"atomic_(none|hca|glob)", fields["atomic_cap"])):
        raise _unknown(fields, "atomic_cap", "ATOMIC_NONE, ATOMIC_HCA or ATOMIC_GLOB")
    flags = _number(fields, "device_cap_flags")
    features: dict[str, object] = {
        "atomics": atomics[1] != "none",
        "xrc": bool(flags & _CAP_XRC),
        "odp": "odp" in fields,
        "timestamps": "timestamps" in fields,
    }
    if not flags & _CAP_FAST_REGISTRATION:
        features["max_fast_reg_pages"] = 0
    return features
