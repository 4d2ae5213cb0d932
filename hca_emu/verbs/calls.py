"""Lets faults, the trace and the explorer see each verb as it is called, whichever interface it came through."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

if TYPE_CHECKING:
    from ..host import Process
    from .context import Context

P = ParamSpec("P")
S = TypeVar("S")
T = TypeVar("T")

_TRACED_BY_ENGINE = {"post_send", "post_recv", "post_srq_recv", "poll_cq", "wait_cq", "req_notify_cq", "get_cq_event"}


class Call:
    """A verb that is about to run. A hook in Engine.call_hooks may refuse it, let others run first, or ask to hear
    how it ends."""

    def __init__(self, name: str, process: "Process", target: Any, bind: Callable[[], dict[str, Any]] = dict) -> None:
        self.name = name  # as in libibverbs, without ibv_
        self.process = process
        self.target = target  # the object whose method it is
        self.result: Any = None
        self.error: BaseException | None = None
        self.on_end: list[Callable[[Call], object]] = []
        self._bind = bind

    def __repr__(self) -> str:
        return f"<Call of {self.name} by {self.process}>"

    @functools.cached_property
    def arguments(self) -> dict[str, Any]:
        """Those that were given, by name."""
        return self._bind()

    def make(self, hooks: list[Callable[["Call"], object]], run: Callable[[], T]) -> T:
        recorder = None if self.name in _TRACED_BY_ENGINE else self.process.host.fabric.engine.recorder
        try:
            for hook in list(hooks):
                hook(self)
            if recorder:
                recorder.begin_call(self)
            self.result = result = run()
        except BaseException as error:
            self.error = error
            raise
        finally:
            if recorder:
                recorder.end_call(self)
            for listener in self.on_end:
                listener(self)
        return result


def verb(name: str | None = None) -> Callable[[Callable[Concatenate[S, P], T]], Callable[Concatenate[S, P], T]]:
    """Mark a method of a context or of one of its objects as a verb. By default it has the method's name."""

    def mark(method: Callable[Concatenate[S, P], T]) -> Callable[Concatenate[S, P], T]:
        positional = method.__code__.co_varnames[1 : method.__code__.co_argcount]
        is_traced_here = name not in _TRACED_BY_ENGINE

        @functools.wraps(method)
        def observed(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
            hooks = self.engine.call_hooks
            if not hooks and not (is_traced_here and self.engine.recorder):
                return method(self, *args, **kwargs)
            context: Context = getattr(self, "context", self)
            if context.from_boot:
                return method(self, *args, **kwargs)
            called = self.closing_verb if method.__name__ == "close" else name or method.__name__
            call = Call(called, context.process, self, lambda: dict(zip(positional, args, strict=False), **kwargs))
            return call.make(hooks, lambda: method(self, *args, **kwargs))

        return observed

    return mark
