"""Every finite thing that a device hands out, and the lease that gives it back."""

import errno
import heapq
from typing import TYPE_CHECKING, Any, Protocol, Self

from .._engine import lib
from ..errors import ExhaustedError
from .sizing import power_of_two

if TYPE_CHECKING:
    from ..host import Process
    from .device import Device


class Pool(Protocol):
    name: str
    setting: str
    errno: int
    holders: dict["Process", int]

    def take(self, amount: int) -> int | None:
        """The number or place of what was taken. None if there is not enough."""

    def give_back(self, token: int, amount: int) -> None: ...

    def shortage(self, amount: int) -> str: ...


class Budget:
    """A plain count."""

    def __init__(self, name: str, setting: str, limit: int, code: int = errno.ENOMEM) -> None:
        self.name, self.setting, self.limit, self.errno = name, setting, limit, code
        self.used = 0
        self.holders: dict[Process, int] = {}

    def take(self, amount: int) -> int | None:
        if self.used + amount > self.limit:
            return None
        self.used += amount
        return 0

    def give_back(self, token: int, amount: int) -> None:
        self.used -= amount

    def shortage(self, amount: int) -> str:
        return f"{self.used} of the device's {self.limit} {self.name} are in use, and this needs {amount}"


class NumberPool(Budget):
    """Indexes from `first` into a table of 2^k entries. A number is an index under a generation."""

    def __init__(
        self,
        name: str,
        setting: str,
        limit: int,
        code: int = errno.ENOMEM,
        *,
        first: int = 1,
        table: int = 0,
        lowest_first: bool = False,
        number_bits: int = 0,
        stagger: int = 0,
    ) -> None:
        self.table = table or power_of_two(first + limit)
        super().__init__(name, setting, min(limit, self.table - first), code)
        self._first = first
        self._lowest_first = lowest_first
        self._number_mask = (1 << number_bits) - 1
        self._next = first + stagger % (self.table - first)
        self._generation = 0
        self._taken: set[int] = set()
        self._freed: list[int] = []

    def take(self, amount: int) -> int | None:
        if super().take(amount) is None:
            return None
        if self._freed:
            index = heapq.heappop(self._freed)
        else:
            while self._next in self._taken or self._next == self.table:
                if self._next == self.table:
                    self._next = self._first
                    self._age()
                else:
                    self._next += 1
            index = self._next
            self._next += 1
        self._taken.add(index)
        number = self._generation | index
        return index if number == self._number_mask else number  # all ones is the multicast QPN

    def give_back(self, token: int, amount: int) -> None:
        self.used -= amount
        index = token % self.table
        self._taken.remove(index)
        if self._lowest_first:
            heapq.heappush(self._freed, index)
            self._age()

    def _age(self) -> None:
        self._generation = (self._generation + self.table) & self._number_mask


class TranslationTable(Budget):
    """The MTT, counted in pages. The engine's buddy allocator places them."""

    def __init__(self, device: "Device") -> None:
        profile = device.profile
        self._device = device
        self._per_segment = 1 << profile.log_mtts_per_seg
        super().__init__(
            "MTT entries", "num_mtt or log_mtts_per_seg", power_of_two(profile.num_mtt) * self._per_segment
        )
        if profile.reserved_mtts:
            self.take(profile.reserved_mtts * self._per_segment)

    def _rounded(self, pages: int) -> int:
        return max(power_of_two(pages), self._per_segment)

    def take(self, amount: int) -> int | None:
        if amount > self.limit:
            return None
        segment: int = lib.hca_mtt_alloc(self._device.engine.actor, self._device.ref, amount)
        if segment < 0:
            return None
        self.used += self._rounded(amount)
        return segment

    def give_back(self, token: int, amount: int) -> None:
        lib.hca_mtt_free(self._device.engine.actor, self._device.ref, token, amount)
        self.used -= self._rounded(amount)

    def shortage(self, amount: int) -> str:
        orders = lib.hca_mtt_free_orders(self._device.engine.actor, self._device.ref)
        largest = (1 << orders.bit_length() >> 1) * self._per_segment
        return (
            f"{amount} pages need a block of {self._rounded(amount)} MTT entries, the largest free one has {largest}, "
            f"and {self.used} of the device's {self.limit} are in use"
        )


class Pools:
    def __init__(self, device: "Device") -> None:
        profile = device.profile
        queue_errno = getattr(errno, profile.queue_limit_errno)
        policy: dict[str, Any] = {
            "lowest_first": profile.numbering == "lowest",
            "stagger": device.id * 0x40 % 0x1000 if profile.numbering == "staggered" else 0,
        }
        first_qp = profile.reserved_qps + 4  # QP0 and QP1 of two ports come first
        keys = device.key_format
        qp_table = min(power_of_two(profile.reserved_qps + max(profile.max_qp, 1024)), 1 << profile.qpn_bits)
        self.qp = NumberPool(
            "QPs",
            "max_qp",
            profile.max_qp,
            queue_errno,
            first=first_qp,
            table=qp_table,
            number_bits=profile.qpn_bits,
            **policy,
        )
        self.mpt = NumberPool(
            "MPT entries", "max_mr", profile.max_mr, first=keys.first_index, table=keys.table, number_bits=32, **policy
        )
        self.mtt = TranslationTable(device)
        self.cq = NumberPool("CQs", "max_cq", profile.max_cq, queue_errno)
        self.pd = NumberPool("PDs", "max_pd", profile.max_pd)
        self.srq = NumberPool("SRQs", "max_srq", min(profile.max_srq, 2**24 - 1))
        self.xrcd = NumberPool("XRC domains", "max_pd", profile.max_pd)
        self.ah = Budget("address handles", "max_ah", profile.max_ah)
        self.mw = Budget("memory windows", "max_mw", profile.max_mw)
        self.dm = Budget("bytes of device memory", "max_dm_size", profile.max_dm_size)


class Lease:
    """What one object has taken. As a context manager, it gives everything back if the creation fails."""

    __slots__ = ("_held", "_process", "what")

    def __init__(self, process: "Process", what: str) -> None:
        self._process = process
        self._held: list[tuple[Pool, int, int]] = []
        self.what = what

    def take(self, pool: Pool, amount: int = 1) -> int:
        token = pool.take(amount)
        if token is None:
            largest = heapq.nlargest(3, pool.holders.items(), key=lambda holder: holder[1])
            holders = ", ".join(f"{process} holds {held}" for process, held in largest)
            why = pool.shortage(amount) + (holders and f" ({holders})")
            raise ExhaustedError(self.what, why, f"free some, or raise {pool.setting} in the profile", errno=pool.errno)
        pool.holders[self._process] = pool.holders.get(self._process, 0) + amount
        self._held.append((pool, token, amount))
        return token

    def release(self) -> None:
        while self._held:
            pool, token, amount = self._held.pop()
            pool.give_back(token, amount)
            pool.holders[self._process] -= amount
            if not pool.holders[self._process]:
                del pool.holders[self._process]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *exc_info: object) -> None:
        if kind is not None:
            self.release()
