"""Every finite thing that a device hands out, and the lease that gives it back."""

import errno
import heapq
from collections import Counter
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from .._engine import PAGE_SIZE
from ..errors import ExhaustedError
from ..host import Closeable, PinnedPages, Process
from .node import alloc_mtt, free_mtt, largest_free_mtt_block
from .sizing import power_of_two

if TYPE_CHECKING:
    from .device import Device


_HOLDERS_SHOWN = 3


class PoolUse(NamedTuple):
    """How much of one of a device's pools is in use.

    Attributes:
        setting: The profile setting that raises `limit`.
        holders: How much each process holds. Firmware holds the rest of `used`.
    """

    used: int
    limit: int
    setting: str
    holders: dict[str, int]


class Budget:
    """A plain count."""

    kind = ""  # its name in Pools

    def __init__(self, name: str, setting: str, limit: int, code: int = errno.ENOMEM) -> None:
        self.name, self.setting, self.limit, self.errno = name, setting, limit, code
        self.used = 0
        self.holders: dict[Process, int] = {}

    def cost(self, amount: int) -> int:
        return amount

    def take(self, amount: int) -> int | None:
        """The number or offset of what was taken. None if there is not enough."""
        if self.used + amount > self.limit:
            return None
        self.used += amount
        return 0

    def give_back(self, token: int, amount: int) -> None:
        self.used -= amount

    def take_reserved(self) -> int | None:
        """From what the driver set aside at boot, which `limit` leaves out. None if that is used up."""
        return 0

    def give_back_reserved(self, token: int) -> None:
        """Undo `take_reserved`."""

    def shortage(self, amount: int) -> str:
        return f"{self.used} of the device's {self.limit} {self.name} are in use, and this needs {amount}"

    def use(self) -> PoolUse:
        return PoolUse(self.used, self.limit, self.setting, {str(owner): held for owner, held in self.holders.items()})

    def exhausted(self, what: str, amount: int) -> ExhaustedError:
        holders = Counter(self.holders)
        largest = holders.most_common(_HOLDERS_SHOWN)
        parts = [f"{process} holds {held}" for process, held in largest]
        if others := len(self.holders) - len(largest):
            parts.append(f"{others} more hold {holders.total() - sum(held for _, held in largest)}")
        if reserved := self.used - holders.total():
            parts.append(f"firmware holds {reserved}")
        why = self.shortage(amount) + (f" ({', '.join(parts)})" if parts else "")
        return ExhaustedError(what, why, f"free some, or raise {self.setting} in the profile", errno=self.errno)

    def credit(self, process: Process, amount: int) -> None:
        if held := self.holders.get(process, 0) + amount:
            self.holders[process] = held
        else:
            del self.holders[process]
        if recorder := process.host.fabric.trace.recorder:
            recorder.pool(process.host, self.name, self.used, self.limit)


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
        reserved: range | None = None,
    ) -> None:
        """By default the reserved numbers lie above the table."""
        self.table = table or power_of_two(first + limit)
        super().__init__(name, setting, min(limit, self.table - first), code)
        self._first = first
        self._lowest_first = lowest_first
        self._number_mask = (1 << number_bits) - 1
        self._next = first + stagger % max(self.table - first, 1)  # a card may have none of these
        self._generation = 0
        self._taken: set[int] = set()
        self._freed: list[int] = []
        self._reserved = range(self.table + 1, 2**32) if reserved is None else reserved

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

    def take_reserved(self) -> int | None:
        number = next((number for number in self._reserved if number not in self._taken), None)
        if number is not None:
            self._taken.add(number)
        return number

    def give_back_reserved(self, token: int) -> None:
        self._taken.remove(token)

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

    def cost(self, amount: int) -> int:
        return max(power_of_two(amount), self._per_segment)

    def take(self, amount: int) -> int | None:
        if amount > self.limit:
            return None
        segment = alloc_mtt(self._device, amount)
        if segment < 0:
            return None
        self.used += self.cost(amount)
        return segment

    def give_back(self, token: int, amount: int) -> None:
        free_mtt(self._device, token, amount)
        self.used -= self.cost(amount)

    def shortage(self, amount: int) -> str:
        largest = largest_free_mtt_block(self._device) * self._per_segment
        return (
            f"{amount} pages need a block of {self.cost(amount)} MTT entries, the largest free one has {largest}, "
            f"and {self.used} of the device's {self.limit} are in use"
        )


class MulticastGroups(Budget):
    """A group takes one entry however many QPs attach. It is counted against the process of the earliest."""

    def __init__(self, device: "Device") -> None:
        super().__init__("multicast groups", "max_mcast_grp", device.profile.max_mcast_grp)
        self._max_qps = device.profile.max_mcast_qp_attach
        self._members: dict[bytes, dict[object, Process]] = {}  # each QP, and its owner

    def require_room(self, what: str, mgid: bytes) -> None:
        members = self._members.get(mgid, {})
        if not members and self.used >= self.limit:
            raise self.exhausted(what, 1)
        if len(members) >= self._max_qps:
            group = Budget("places in this group", "max_mcast_qp_attach", self._max_qps)
            group.used, group.holders = len(members), Counter(members.values())
            raise group.exhausted(what, 1)

    def attach(self, mgid: bytes, qp: object, owner: Process) -> None:
        self._set(mgid, self._members.get(mgid, {}) | {qp: owner})

    def detach(self, mgid: bytes, qp: object) -> None:
        self._set(mgid, {member: owner for member, owner in self._members[mgid].items() if member is not qp})

    def _set(self, mgid: bytes, members: dict[object, Process]) -> None:
        before = self._members.pop(mgid, None)
        if members:
            self._members[mgid] = members
        self.used = len(self._members)
        if before:
            self.credit(next(iter(before.values())), -1)
        if members:
            self.credit(next(iter(members.values())), 1)


class Pools:
    """The finite things that a device hands out: `device.pools`. All of a host's processes share them."""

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
            "MPT entries",
            "max_mr",
            profile.max_mr,
            first=keys.first_index,
            table=keys.table,
            number_bits=32,
            reserved=range(1, keys.first_index),
            **policy,
        )
        self.mtt = TranslationTable(device)
        self.cq = NumberPool("CQs", "max_cq", profile.max_cq, queue_errno)
        self.pd = NumberPool("PDs", "max_pd", profile.max_pd)
        self.srq = NumberPool("SRQs", "max_srq", min(profile.max_srq, 2**24 - 1))
        self.xrcd = NumberPool("XRC domains", "max_pd", profile.max_pd)
        self.ah = Budget("address handles", "max_ah", profile.max_ah)
        self.mw = Budget("memory windows", "max_mw", profile.max_mw)
        self.dm = Budget("bytes of device memory", "max_dm_size", profile.max_dm_size)
        self.mcast = MulticastGroups(device)
        for kind, pool in vars(self).items():
            pool.kind = kind

    def use(self) -> dict[str, PoolUse]:
        """Return the use of each pool by its name: qp, cq, pd, srq, mpt, mtt, mcast, xrcd, ah, mw and dm.

        The MTT is counted in entries, and device memory in bytes.
        """
        return {kind: pool.use() for kind, pool in vars(self).items()}


class Lease:
    """What one object has taken. As a context manager, it gives everything back if the creation fails."""

    __slots__ = ("_held", "_memory", "process", "what")

    def __init__(self, process: Process, what: str) -> None:
        self.process = process
        self._held: list[tuple[Budget, int, int, int]] = []
        self._memory: list[Closeable] = []
        self.what = what

    def take(self, pool: Budget, amount: int = 1) -> int:
        self._consult_faults(pool.kind, amount)
        token = pool.take(amount)
        if token is None:
            raise pool.exhausted(self.what, amount)
        cost = pool.cost(amount)
        pool.credit(self.process, cost)
        self._held.append((pool, token, amount, cost))
        return token

    def pin(self, pages: int, address: int | None = None, length: int = 0) -> None:
        """Charge the process for pinned pages: those of a range, or with no address, pages of their own."""
        if not self.process.in_kernel:
            self._consult_faults("pinned", pages)
            self.keep(PinnedPages(self.process, self.what, pages, address, length or pages * PAGE_SIZE))

    def _consult_faults(self, kind: str, amount: int) -> None:
        if hook := self.process.host.fabric.hooks.before_allocation:
            hook(kind, self.process, self.what, amount)

    def keep(self, memory: Closeable) -> None:
        self._memory.append(memory)

    def release(self) -> None:
        while self._held:
            pool, token, amount, cost = self._held.pop()
            pool.give_back(token, amount)
            pool.credit(self.process, -cost)
        while self._memory:
            self._memory.pop().close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *exc_info: object) -> None:
        if kind is not None:
            self.release()


class BootLease(Lease):
    """For what a real kernel has from boot and ours makes on first use. It cannot have lost a race for a pool."""

    __slots__ = ("_reserved",)

    def __init__(self, process: Process, what: str) -> None:
        super().__init__(process, what)
        self._reserved: list[tuple[Budget, int]] = []

    def take(self, pool: Budget, amount: int = 1) -> int:
        token = pool.take_reserved()
        if token is None:
            return super().take(pool, amount)
        self._reserved.append((pool, token))
        return token

    def release(self) -> None:
        while self._reserved:
            pool, token = self._reserved.pop()
            pool.give_back_reserved(token)
        super().release()
