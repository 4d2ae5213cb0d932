"""Which Linux release a host runs, and what that changes in its page allocator."""

import re
from typing import NamedTuple

from ...errors import InputError


class KernelRelease(NamedTuple):
    """A Linux release, which compares as a tuple. Its properties say how its page allocator behaves."""

    major: int
    minor: int
    patch: int = 0

    @classmethod
    def parse(cls, release: "str | KernelRelease") -> "KernelRelease":
        """Read a release such as `"2.6.22"` or `"6.12"`. Any other text raises a `ValueError`."""
        if isinstance(release, KernelRelease):
            return release
        match = re.match(r"(\d{1,2})\.(\d{1,2})(?:\.(\d{1,3}))?", release)
        if not match:
            raise InputError(f"{release!r} is not a Linux release such as 2.6.22 or 6.12")
        return cls(*map(int, match.groups("0")))

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}.{self.patch}".removesuffix(".0")

    @property
    def compacts(self) -> bool:
        """Whether the kernel can compact memory."""
        return self >= (2, 6, 35)

    @property
    def off_by_two(self) -> bool:
        """The watermark check took 2^order + 1 pages off the free count, where 2^order - 1 was meant."""
        return (2, 6, 38) <= self < (3, 3)

    @property
    def has_highatomic(self) -> bool:
        """A reserve for atomic requests replaced the watermark of each order."""
        return self >= (4, 4)

    @property
    def discounts_root(self) -> bool:
        """The OOM killer took 3% off the score of a privileged task."""
        return self < (4, 17)
