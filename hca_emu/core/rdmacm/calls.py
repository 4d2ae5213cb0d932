"""Pass Python code's rdma_cm calls to the call hooks, for faults and sweeps. uapi does that for real programs."""

import functools
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

from ...verbs import Call

P = ParamSpec("P")
S = TypeVar("S")
T = TypeVar("T")


def rdma_call(name: str) -> Callable[[Callable[Concatenate[S, P], T]], Callable[Concatenate[S, P], T]]:
    """For the methods of an id, and of the stack that creates ids."""

    def mark(method: Callable[Concatenate[S, P], T]) -> Callable[Concatenate[S, P], T]:
        @functools.wraps(method)
        def observed(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
            fabric = self.host.fabric
            if fabric.engine.shared or not fabric.hooks.calls:
                return method(self, *args, **kwargs)
            channel = getattr(self, "channel", None) or kwargs.get("channel") or next(iter(args), None)
            process: Any = getattr(channel, "process", None) or kwargs.get("process") or self.host.process
            return Call(f"rdma_{name}", process, self).make(lambda: method(self, *args, **kwargs))

        return observed

    return mark
