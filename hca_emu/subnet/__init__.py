"""The subnet manager, the kernel's management stack, and RoCE's network."""

from .sm import SubnetManager

__all__ = ["SubnetManager"]
