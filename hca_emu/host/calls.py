"""A verb as it is being called, and the hooks through which faults and the explorer see it."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from .call_tracing import trace_begin, trace_end
from .process import Process

T = TypeVar("T")

TRACED_BY_ENGINE = {"post_send", "post_recv", "post_srq_recv", "poll_cq", "wait_cq", "req_notify_cq", "get_cq_event"}


class Call:
    """A verb that is about to run. A hook in Hooks.calls may refuse it, let others run first, or ask to hear
    how it ends."""

    def __init__(self, name: str, process: Process, target: Any, bind: Callable[[], dict[str, Any]] = dict) -> None:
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

    def make(self, run: Callable[[], T], hooks: list[Callable[["Call"], object]] | None = None) -> T:
        """Run it after the hooks, which by default are the fabric's, and trace it."""
        fabric = self.process.host.fabric
        recorder = None if self.name in TRACED_BY_ENGINE else fabric.trace.recorder
        try:
            for hook in hooks or list(fabric.hooks.calls):
                hook(self)
            if recorder:
                trace_begin(recorder, self)
            self.result = result = run()
        except BaseException as error:
            self.error = error
            raise
        finally:
            if recorder:
                trace_end(recorder, self)
            for listener in self.on_end:
                listener(self)
        return result


class Hooks:
    """`fabric.hooks`. With none in place, a verb makes no Call."""

    def __init__(self, calls: list[Callable[[Call], object]]) -> None:
        self.calls = calls  # changed only in place, since verbs objects share the list
        self.before_allocation: Callable[[str, Process, str, int], None] | None = None  # kind, process, what, amount
        self.may_postpone = False  # while a program's request is being answered and has had no effect yet


def preempt_around(call: Call) -> None:
    """The hook that lets an explored schedule switch tasks before and after each verb."""
    scheduler = call.process.host.fabric.scheduler

    def after(call: Call) -> None:
        if call.error is None and not (scheduler.current.empty_polls > 1 and call.name == "poll_cq"):
            scheduler.preempt(f"returns from {call.name}")

    if not (scheduler.current.empty_polls and call.name == "poll_cq"):
        scheduler.preempt(f"calls {call.name}")
    # `after` may switch tasks, so it appends itself only when the call ends, behind every other listener.
    call.on_end.append(lambda call: call.on_end.append(after))
