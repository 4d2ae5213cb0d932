"""What the fabric runs: the subnet manager and its SA, or on RoCE an Ethernet."""

from .sm import SubnetManager

__all__ = ["SubnetManager"]
