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
    """A machine with its devices, made by `Fabric.add_host`.

    `device`, `port` and `link` are the first of each, and a cabled port comes first.

    Attributes:
        name: Its name.
        fabric: Its fabric.
        devices: Its devices.
        log: Its `KernelLog`.
        process: The process that owns a context unless `open` is given another.
    """

    fabric: "Fabric"

    def spawn(
        self, function: Callable[..., T], *args: object, name: str | None = None, daemon: bool = False
    ) -> Task[T]:
        """Start a task, as `Fabric.spawn` does, for code on pyverbs or libibverbs. It finds only this host's devices.

        Call `load_shim` before those libraries are loaded.
        """
        from ..inprocess import spawn

        name = name or getattr(function, "__name__", None) or "task"
        return spawn(self, functools.partial(function, *args), name, daemon)

    def run(self, function: Callable[..., T], *args: object) -> T:
        """Start a task as `spawn` does, wait for it, and return its result. Other tasks run meanwhile."""
        return self.spawn(function, *args).join()
