"""Devices as the driver sees them: profiles, ports, and the pools that objects are allocated from."""

from .device import Device, DMAMapping
from .gids import GIDEntry
from .link import Link
from .node import Identity, Node, NodeTable, Port, PortAttributes, PortStatistics
from .pools import BootLease, Lease, PoolUse
from .profile import Profile, ProfileError, load_profile, parse_settings, profile_names
from .queue_memory import take_queue_memory
