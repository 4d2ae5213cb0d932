"""A machine with its devices."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from ..core.host import KernelHost
from ..sim import Task

if TYPE_CHECKING:
    from .fabric import Fabric

T = TypeVar("T")


class Host(KernelHost):
    """Made by Fabric.add_host. `device`, `port` and `link` are the first of each, and a cabled port comes first."""

    fabric: "Fabric"

    def spawn(
        self, function: Callable[..., T], *args: object, name: str | None = None, daemon: bool = False
    ) -> Task[T]:
        """Like Fabric.spawn, for code on pyverbs or libibverbs: it finds this host's devices, and only those."""
        from ..inprocess import spawn

        name = name or getattr(function, "__name__", None) or "task"
        return spawn(self, functools.partial(function, *args), name, daemon)

    def run(self, function: Callable[..., T], *args: object) -> T:
        """spawn, and wait for the result. Other tasks run meanwhile."""
        return self.spawn(function, *args).join()
