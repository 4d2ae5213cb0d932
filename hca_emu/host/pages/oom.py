"""The OOM killer's choice."""

from collections.abc import Iterable
from dataclasses import dataclass

from .kernel import KernelRelease

_EXEMPT = -1000


@dataclass(frozen=True)
class OOMTask:
    """A row of the task table. Sizes are in pages."""

    pid: int
    name: str
    rss: int
    page_tables: int = 0
    swapped: int = 0
    oom_score_adj: int = 0
    uid: int = 0
    total_vm: int = 0

    def badness(self, total_pages: int, kernel: KernelRelease) -> int:
        """Return the OOM killer's score for the task. `total_pages` counts RAM and swap."""
        points = self.rss + self.page_tables + self.swapped
        if self.uid == 0 and kernel.discounts_root:
            points -= points * 3 // 100
        return points + self.oom_score_adj * (total_pages // 1000)


def rank_victims(tasks: Iterable[OOMTask], total_pages: int, kernel: KernelRelease) -> list[OOMTask]:
    """The tasks that may be killed, the first to go first. `total_pages` counts RAM and swap."""
    eligible = (task for task in tasks if task.oom_score_adj != _EXEMPT and task.pid != 1)
    return sorted(eligible, key=lambda task: -task.badness(total_pages, kernel))
