"""What all the verbs objects of one fabric share."""

import itertools
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

from ..device import Port
from ..host.calls import Hooks
from ..trace import Trace

if TYPE_CHECKING:
    from . import (
        AddressVector,
        BaseQP,
        CompletionChannel,
        CompletionQueue,
        Context,
        Keyed,
        QueuePair,
        Resource,
        SharedReceiveQueue,
    )
    from .xrc import XRCTarget


class PathObserver(Protocol):
    def read_lid_zero(self, port: Port, context: "Context", /) -> None: ...
    def new_path(self, user: "Resource", av: Any, /) -> None: ...
    def modified(self, qp: "BaseQP", attributes: Any, mask: int, /) -> None: ...


class VerbsObserver(Protocol):
    """What the verbs tell check.Auditor."""

    events_owed: Counter["Resource"]
    awaits_own_acks: "Resource | None"

    @property
    def paths(self) -> PathObserver: ...
    def created(self, queue: "QueuePair | SharedReceiveQueue | CompletionQueue", /) -> None: ...
    def deregistering(self, region: "Keyed", /) -> None: ...
    def destroying(self, queue: "Resource", /) -> None: ...
    def destroy_blocked(self, context: "Context | None", program: str, events: int, /) -> None: ...
    def closing(self, thing: "Resource", /) -> None: ...


class Registry:
    """`fabric.registry`: turns the engine's cookies back into objects, and knows who watches them."""

    def __init__(
        self, trace: Trace, hooks: Hooks, auditor: VerbsObserver, on_address: Callable[["AddressVector"], None]
    ) -> None:
        self.on_address = on_address  # told of each new address handle's destination
        self.trace, self.callers, self.call_hooks, self.auditor = trace, trace.callers, hooks.calls, auditor
        self.handles = itertools.count(1)
        self.objects: dict[int, Resource | XRCTarget] = {}  # by handle, which is the engine's cookie
        self.channels: dict[int, CompletionChannel] = {}  # by channel id
        self.locate: Callable[[], object] | None = None  # says where a new object is being created
        trace.callers.on_noting_all.append(self._note_every_post)

    def _note_every_post(self) -> None:
        for thing in self.objects.values():
            if hasattr(thing, "posts_to_note"):
                thing.posts_to_note = -1
