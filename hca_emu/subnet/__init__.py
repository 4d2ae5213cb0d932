"""Subnet management."""

from .sm import SubnetManager

__all__ = ["SubnetManager"]
