"""The SCSI RDMA Protocol over the CM: a target with one RAM disk, and an initiator that reads and writes it."""

from .initiator import Initiator, LoginRejected
from .target import Target
from .units import BLOCK_SIZE, Rejection, TargetAddress

__all__ = ["BLOCK_SIZE", "Initiator", "LoginRejected", "Rejection", "Target", "TargetAddress"]
