"""What RDS takes as it runs: a page for each posted receive, and an FMR for each buffer that it registers for RDMA."""

import contextlib
import errno
from collections.abc import Sequence

from ... import FMR, Access, ExhaustedError, Host, ProtectionDomain
from ...host.pages import GFP, Caller, PageAllocationError

FMR_PAGES = 256
_WARNING_INTERVAL = 5
_REFILL = ("rds_ib_recv_refill", "rds_ib_recv_cq_comp_handler")
# The log names the task that was interrupted. By the time that an atomic request fails, kswapd is running.
_INTERRUPT = Caller("kswapd0", trace=(*_REFILL, "do_IRQ", "shrink_zone", "balance_pgdat", "kswapd"))
_WORKER = Caller("krdsd", trace=(_REFILL[0], "rds_recv_worker"))


class Fragments:
    """A page stays with its message until a program has read that. `shortfalls` counts refills that stopped early."""

    def __init__(self, host: Host) -> None:
        self.shortfalls = 0
        self._host = host
        self._pages = None if host.page_allocator is None else host.memory.add_consumer("rds")
        self._quiet_until = 0.0

    def take(self, count: int, *, in_interrupt: bool) -> int:
        """How many it got. An interrupt may dig into the reserves, but cannot wait for reclaim."""
        if self._pages is None or not count:
            return count
        self._pages.gfp = gfp = (GFP.ATOMIC if in_interrupt else GFP.KERNEL) | GFP.HIGHMEM
        taken = self._pages.snatch(count)
        with contextlib.suppress(PageAllocationError):
            while taken < count:
                self._wait_for_page(gfp, _INTERRUPT if in_interrupt else _WORKER)
                taken += self._pages.snatch(count - taken)
        return taken

    def _wait_for_page(self, gfp: GFP, caller: Caller) -> None:
        now = self._host.fabric.now
        try:
            flags = gfp | GFP.NOWARN if now < self._quiet_until else gfp
            self._host.memory.alloc_pages(0, flags, caller=caller).close()
        except PageAllocationError:
            self.shortfalls += 1
            if now >= self._quiet_until:
                self._quiet_until = now + _WARNING_INTERVAL
            raise

    def give_back(self, count: int) -> None:
        if self._pages is not None:
            self._pages.shrink(count)

    def close(self) -> None:
        if self._pages is not None:
            self._pages.close()


class Regions:
    """RDS's own pool. It grows on demand up to `limit` FMRs, each with room for 256 pages however few it maps."""

    def __init__(self, pd: ProtectionDomain, limit: int) -> None:
        self.size = 0
        self._pd, self._limit = pd, limit
        self._clean: list[FMR] = []
        self._mapped: dict[int, FMR] = {}  # by rkey

    def rds_ib_alloc_fmr(self) -> FMR:
        if self._clean:
            return self._clean.pop()
        if self.size >= self._limit:
            why = f"all {self._limit} FMRs of RDS's pool are in use"
            raise ExhaustedError("lend a buffer", why, "raise fmr_pool_size", errno=errno.EAGAIN)
        fmr = self._pd.alloc_fmr(Access.LOCAL_WRITE | Access.REMOTE_READ | Access.REMOTE_WRITE, max_pages=FMR_PAGES)
        self.size += 1
        return fmr

    def rds_ib_get_mr(self, pages: Sequence[int]) -> int:
        fmr = self.rds_ib_alloc_fmr()
        self._clean.append(fmr)  # where it stays if the map is refused
        fmr.map(pages, 0)
        self._mapped[fmr.rkey] = self._clean.pop()
        return fmr.rkey

    def release(self, rkey: int) -> None:
        if fmr := self._mapped.pop(rkey, None):
            fmr.unmap()
            self._clean.append(fmr)
