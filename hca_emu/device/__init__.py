"""Devices as the driver sees them: profiles, ports, and the pools that objects are allocated from."""

from .device import Device, DMAMapping
from .node import Node, Port, PortAttributes
from .pools import Lease
from .profile import Profile, ProfileError, load_profile, parse_settings, profile_names

__all__ = [
    "DMAMapping",
    "Device",
    "Lease",
    "Node",
    "Port",
    "PortAttributes",
    "Profile",
    "ProfileError",
    "load_profile",
    "parse_settings",
    "profile_names",
]
