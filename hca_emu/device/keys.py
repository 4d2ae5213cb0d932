"""How a number from the MPT pool becomes an lkey and an rkey."""

import itertools

from .profile import Profile
from .sizing import power_of_two

_MASK = 0xFFFF_FFFF
_LOW_BYTE_STEP = 1 << 24  # before the rotation


class KeyFormat:
    def __init__(self, profile: Profile) -> None:
        self._name = name = profile.key_format
        self.first_index = max(profile.reserved_mrs, 1)
        self.table = table = min(power_of_two(self.first_index + profile.max_mr), 1 << (23 if name == "sinai" else 24))
        self._tags = itertools.count(1)
        self.rotation = 0 if name == "plain" else 8
        self._remap_step = table if name in ("plain", "rotated") else _LOW_BYTE_STEP
        self.max_remaps = (1 << 32) // self._remap_step - 1

    def keys(self, number: int) -> tuple[int, int]:
        if self._name in ("split", "tagged"):
            number = number % self.table | next(self._tags) % 256 << 24
        elif self._name == "sinai":
            number = number & 0x7FFFFF | (number & 8) << 20
        return self._pair(number)

    def remapped(self, lkey: int) -> tuple[int, int]:
        """The keys of an FMR's next mapping."""
        number = (lkey >> self.rotation | lkey << 32 - self.rotation) & _MASK
        return self._pair(number + self._remap_step & _MASK)

    def _pair(self, number: int) -> tuple[int, int]:
        lkey = (number << self.rotation | number >> 32 - self.rotation) & _MASK
        return lkey, lkey ^ 0x80 if self._name == "split" else lkey
