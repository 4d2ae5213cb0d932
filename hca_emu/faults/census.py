"""Lists the calls of one run, so that later runs can fail or pause them one by one."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable
from typing import NamedTuple

from ..errors import check_range
from ..verbs import Call
from .options import MOST


class FaultPoint(NamedTuple):
    """One call, named in a way that another run can find, however its processes interleave."""

    call: str
    host: str
    program: str
    instance: int
    nth: int

    def scope(self, onwards: bool = False) -> str:
        """A fault's keywords for this call and, if `onwards`, for the later ones of its verb and process."""
        import shlex

        which = f"after={self.nth - 1}" if onwards else f"nth={self.nth}"
        return f"host={shlex.quote(self.host)} program={shlex.quote(self.program)} instance={self.instance} {which}"

    def __str__(self) -> str:
        return f"{self.call} number {self.nth} of {self.program} on {self.host}"


class Census:
    """A call hook. Of a call site that is in a loop it keeps `per_site` calls: the first ones, and the last."""

    def __init__(self, names: Collection[str], per_site: int, find_site: Callable[[], Hashable]) -> None:
        self.names, self._find_site = names, find_site
        self._per_site = check_range("list calls", "per_site", per_site, 1, MOST)
        self._counts: Counter[Hashable] = Counter()
        self._by_site: dict[Hashable, list[FaultPoint]] = {}
        self.points: dict[FaultPoint, Hashable] = {}  # in order, with their sites
        self.total = 0

    def __call__(self, call: Call) -> None:
        if call.name not in self.names:
            return
        process, site = call.process, self._find_site()
        self.total += 1
        self._counts[process, call.name] += 1
        point = FaultPoint(
            call.name, process.host.name, process.name, process.instance, self._counts[process, call.name]
        )
        kept = self._by_site.setdefault((call.name, process.host, site), [])
        if len(kept) == self._per_site:
            if self._per_site == 1:
                return
            del self.points[kept.pop()]
        kept.append(point)
        self.points[point] = site
