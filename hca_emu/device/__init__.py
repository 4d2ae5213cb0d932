"""Devices as the driver sees them: profiles, ports, and the pools that objects are allocated from."""

from .device import Device, DMAMapping
from .node import Node, Port, PortAttributes
from .pools import Lease, PoolUse
from .profile import Profile, ProfileError, load_profile, parse_settings, profile_names, read_toml
from .queue_memory import take_queue_memory

__all__ = [
    "DMAMapping",
    "Device",
    "Lease",
    "Node",
    "PoolUse",
    "Port",
    "PortAttributes",
    "Profile",
    "ProfileError",
    "load_profile",
    "parse_settings",
    "profile_names",
    "read_toml",
    "take_queue_memory",
]
