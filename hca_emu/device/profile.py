"""Device profiles: TOML files of limits and quirks. profiles/generic.toml explains every setting."""

import functools
import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ..errors import InputError
from ..errors.inputs import read_toml

FORMAT = 1
_DIRECTORY = os.path.join(os.path.dirname(__file__), "profiles")


class ProfileError(InputError):
    """A profile or a setting cannot be used."""


class Profile(NamedTuple):
    """A device's limits, features and quirks. `hca-emu profile show generic` lists the settings."""

    name: str
    description: str
    driver: str
    vendor_id: int
    vendor_part_id: int
    hw_ver: int
    fw_ver: str
    phys_port_cnt: int
    max_mtu: int
    link_width: int
    lane_speed: str
    max_pkeys: int
    gid_tbl_len: int
    roce_gid_tbl_len: int
    local_ca_ack_delay: int
    num_comp_vectors: int
    max_msg_sz: int
    max_mr_size: int
    page_size_cap: int
    max_qp: int
    max_qp_wr: int
    max_sge: int
    max_inline_data: int
    max_qp_rd_atom: int
    max_qp_init_rd_atom: int
    max_cq: int
    max_cqe: int
    max_mr: int
    max_pd: int
    max_ah: int
    max_srq: int
    max_srq_wr: int
    max_srq_sge: int
    max_mcast_grp: int
    max_mcast_qp_attach: int
    max_mw: int
    max_dm_size: int
    max_fast_reg_pages: int
    max_fmr_pages: int
    atomics: bool
    atomic_write: bool
    xrc: bool
    odp: bool
    timestamps: bool
    parent_domains: bool
    sqd: bool
    numbering: str
    qpn_bits: int
    reserved_qps: int
    reserved_mrs: int
    key_format: str
    num_mtt: int
    log_mtts_per_seg: int
    reserved_mtts: int
    queue_buffers: str
    kernel_queues: str
    wrid_vmalloc: str
    dma_noretry: str
    mem_free: bool
    fmr_alloc_loses_errors: bool
    queue_rounding: str
    cq_rounding: str
    inline_rounding: str
    scatter_to_cqe: int
    early_send_errno: str
    early_recv_errno: str
    oversize_errno: str
    queue_limit_errno: str
    ah_holds_pd: bool
    poisons_failed_wc: bool
    notifies_for_old: bool
    qp_access_is_key_error: bool
    zero_depth_is_one: bool
    reports_sm_change: bool
    reports_same_pkeys: bool
    reports_init_as_error: bool
    vendor_errors: str
    port_act_time: int
    nr_ports: int


# Payload Mb/s of one lane, and the code that ibv_query_port gives for it.
LANE_SPEEDS = {
    "SDR": (2000, 1),
    "DDR": (4000, 2),
    "QDR": (8000, 4),
    "FDR10": (10000, 8),
    "FDR": (13636, 16),
    "EDR": (25000, 32),
    "HDR": (50000, 64),
    "NDR": (100000, 128),
    "XDR": (200000, 256),
}
LINK_WIDTH_CODES = {1: 1, 2: 16, 4: 2, 8: 4, 12: 8}

_CHOICES: dict[str, tuple[object, ...]] = {
    "driver": ("generic", "ehca"),
    "max_mtu": (256, 512, 1024, 2048, 4096),
    "link_width": tuple(LINK_WIDTH_CODES),
    "lane_speed": tuple(LANE_SPEEDS),
    "numbering": ("staggered", "onward", "lowest"),
    "key_format": ("split", "tagged", "plain", "rotated", "sinai"),
    "queue_buffers": ("free", "mtt", "mtt+mpt"),
    "kernel_queues": ("generic", "mthca", "mlx4"),
    "wrid_vmalloc": ("never", "always", "by-kernel"),
    "dma_noretry": ("never", "always", "by-kernel"),
    "queue_rounding": ("exact", "power-of-two", "headroom"),
    "cq_rounding": ("exact", "power-of-two"),
    "inline_rounding": ("exact", "mlx4", "mlx5"),
    "early_send_errno": ("EINVAL", "ENOMEM", "none"),
    "early_recv_errno": ("EINVAL", "none"),
    "oversize_errno": ("EINVAL", "ENOMEM"),
    "queue_limit_errno": ("ENOMEM", "ENOSPC"),
    "vendor_errors": ("none", "mellanox"),
    "nr_ports": (-1, 1, 2),
}

RANGES = {
    **dict.fromkeys(Profile._fields, (0, 2**31 - 1)),
    "phys_port_cnt": (1, 2),
    "max_pkeys": (1, 1024),
    "gid_tbl_len": (1, 256),
    "roce_gid_tbl_len": (0, 256),
    "local_ca_ack_delay": (0, 31),
    "num_comp_vectors": (1, 1024),
    "max_msg_sz": (1, 2**31),
    "max_mr_size": (1, 2**64 - 1),
    "page_size_cap": (1, 2**64 - 1),
    "max_qp": (1, 2**24),
    "max_qp_wr": (1, 2**16),
    "max_sge": (1, 64),
    "max_inline_data": (0, 4096),
    "max_qp_rd_atom": (0, 128),
    "max_qp_init_rd_atom": (0, 128),
    "max_cq": (1, 2**24),
    "max_cqe": (1, 2**24),
    "max_mr": (1, 2**24),
    "max_pd": (1, 2**24),
    "max_srq": (0, 2**24),
    "max_srq_wr": (0, 2**16),
    "max_srq_sge": (0, 64),
    "scatter_to_cqe": (0, 64),
    "max_dm_size": (0, 2**26),
    "max_fast_reg_pages": (0, 2**20),
    "max_fmr_pages": (0, 2**20),
    "qpn_bits": (16, 24),
    "reserved_qps": (0, 2**15),
    "reserved_mrs": (0, 2**15),
    "num_mtt": (1, 2**26),
    "log_mtts_per_seg": (0, 7),
}
_KINDS = {int: "a whole number", bool: "true or false", str: "text"}


def profile_names() -> list[str]:
    """Return the names of the built-in profiles."""
    return sorted(file.removesuffix(".toml") for file in os.listdir(_DIRECTORY) if file.endswith(".toml"))


def load_profile(source: "str | os.PathLike[str] | Profile" = "generic", /, **settings: object) -> Profile:
    """Return a built-in profile by name, or a TOML file's by path, with `settings` changed.

    Raises:
        ProfileError: There is no such profile or setting, a value is invalid, or the file cannot be read.
    """
    profile = source if isinstance(source, Profile) else _find(os.fspath(source), "", ())
    return profile._replace(**_checked(settings, "")) if settings else profile


def parse_settings(assignments: Iterable[str]) -> dict[str, Any]:
    """Turn KEY=VALUE strings from a command line into keywords for load_profile."""
    settings: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals:
            raise ProfileError(f"{assignment!r} is not KEY=VALUE")
        kind = Profile.__annotations__.get(key)
        try:
            value = int(text, 0) if kind is int else text
        except ValueError:
            value = text
        settings[key] = {"true": True, "false": False}.get(text.lower(), text) if kind is bool else value
    return _checked(settings, "")


def _find(source: str, directory: str, extending: tuple[str, ...]) -> Profile:
    if source.lower() in _builtin_names():
        return _builtin(source.lower())
    path = os.path.join(directory, source)
    if not os.path.isfile(path):
        raise ProfileError(f"{path!r} is neither a file nor a built-in profile ({', '.join(profile_names())})")
    if os.path.realpath(path) in extending:
        raise ProfileError(f"{path} extends itself")
    return _read(path, (*extending, os.path.realpath(path)))


@functools.cache
def _builtin_names() -> frozenset[str]:
    return frozenset(profile_names())


@functools.cache
def _builtin(name: str) -> Profile:
    path = os.path.join(_DIRECTORY, f"{name}.toml")
    if name != "generic":
        return _read(path, ())
    return Profile(name=name, **_checked(_parse(path), f"{path}: "))


def _parse(path: str) -> dict[str, Any]:
    return read_toml(path, FORMAT, ProfileError)


def _read(path: str, extending: tuple[str, ...]) -> Profile:
    table = _parse(path)
    base = _find(str(table.pop("extends", "generic")), os.path.dirname(path), extending)
    table.setdefault("name", os.path.splitext(os.path.basename(path))[0])
    return base._replace(**_checked(table, f"{path}: "))


def _checked(settings: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    checked = {key: _spelt_as_listed(key, value) for key, value in settings.items()}
    for key, value in checked.items():
        if fault := _fault(key, value):
            raise ProfileError(prefix + fault)
    return checked


def _spelt_as_listed(key: str, value: Any) -> Any:
    """Letter case does not matter in a choice, such as lane_speed=xdr."""
    if not isinstance(value, str):
        return value
    return next((c for c in _CHOICES.get(key, ()) if isinstance(c, str) and c.lower() == value.lower()), value)


def _fault(key: str, value: Any) -> str | None:
    kind = Profile.__annotations__.get(key)
    if kind is None:
        import difflib

        guess = "".join(
            f" (did you mean {near}?)" for near in difflib.get_close_matches(key.lower(), Profile._fields, 1)
        )
        return f"there is no setting {key!r}{guess}; `hca-emu profile show generic` lists them"
    if type(value) is not kind:
        return f"{key} must be {_KINDS[kind]}, not {value!r}"
    if key in _CHOICES:
        choices = _CHOICES[key]
        return None if value in choices else f"{key} must be one of {', '.join(map(str, choices))}, not {value!r}"
    lowest, highest = RANGES[key]
    if kind is int and not lowest <= value <= highest:
        return f"{key} must be between {lowest} and {highest}, not {value}"
    return None
