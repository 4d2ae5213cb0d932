"""Lets faults, the trace and the explorer see each verb as it is called, whichever interface it came through."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

from ..host.calls import TRACED_BY_ENGINE, Call

if TYPE_CHECKING:
    from .context import Context

P = ParamSpec("P")
S = TypeVar("S")
T = TypeVar("T")


def verb(name: str | None = None) -> Callable[[Callable[Concatenate[S, P], T]], Callable[Concatenate[S, P], T]]:
    """Mark a method of a context or of one of its objects as a verb. By default it has the method's name."""

    def mark(method: Callable[Concatenate[S, P], T]) -> Callable[Concatenate[S, P], T]:
        positional = method.__code__.co_varnames[1 : method.__code__.co_argcount]
        is_traced_here = name not in TRACED_BY_ENGINE

        @functools.wraps(method)
        def observed(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
            if not self.registry.call_hooks and not (is_traced_here and self.registry.trace.recorder):
                return method(self, *args, **kwargs)
            context: Context = getattr(self, "context", self)
            if context.from_boot:
                return method(self, *args, **kwargs)
            called = self.closing_verb if method.__name__ == "close" else name or method.__name__
            call = Call(called, context.process, self, lambda: dict(zip(positional, args, strict=False), **kwargs))
            return call.make(lambda: method(self, *args, **kwargs))

        return observed

    return mark
