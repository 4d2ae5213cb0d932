"""The way that a device takes from a key and an address to a byte."""

from typing import NamedTuple

from .._engine import PAGE_SIZE


class Walk(NamedTuple):
    """`buffer_offset` is worked out from the MTT entry itself, since real addresses differ from run to run."""

    lkey: int
    iova: int
    mpt_index: int
    region_offset: int
    page: int
    page_offset: int
    mtt_index: int
    buffer_offset: int

    def __repr__(self) -> str:
        start = self.iova - self.region_offset
        page_start = self.buffer_offset - self.page_offset
        return (
            f"key {self.lkey:#x} names MPT entry {self.mpt_index}: a region at {start:#x}, "
            f"whose MTT entries start at {self.mtt_index - self.page}\n"
            f"address {self.iova:#x} is {self.region_offset} bytes in: "
            f"page {self.page}, offset {self.page_offset} ({PAGE_SIZE} bytes a page)\n"
            f"MTT entry {self.mtt_index} points at byte {page_start} of the buffer\n"
            f"so the device uses byte {page_start} + {self.page_offset} = {self.buffer_offset}"
        )
