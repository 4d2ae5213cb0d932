"""What a teacher writes."""

import dataclasses
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, Unpack

from .._engine.enums import QPType
from ..errors import InputError
from ..fabric import Fabric
from ..trace import events
from ..verbs import QPChanges, QueuePair


class Scene(SimpleNamespace):
    """A fabric, and the objects that a lesson hands to the learner: each attribute becomes a variable.

    The learner gets copies of the names, so rebinding one changes nothing that a step is judged by.
    """

    fabric: Fabric

    def add_qps(self, qp_type: QPType = QPType.RC) -> None:
        """Host `a` with `pd`, `cq` and `qp`, and host `b` with `peer_pd`, `peer_cq` and `peer`. Both are in RESET."""
        self.a, self.b = self.fabric.add_host("a"), self.fabric.add_host("b")
        self.pd, self.peer_pd = self.a.open().alloc_pd(), self.b.open().alloc_pd()
        self.cq, self.peer_cq = self.pd.context.create_cq(16), self.peer_pd.context.create_cq(16)
        self.qp = self.pd.create_qp(qp_type, send_cq=self.cq, max_send_wr=8, max_recv_wr=8)
        self.peer = self.peer_pd.create_qp(qp_type, send_cq=self.peer_cq, max_send_wr=8, max_recv_wr=8)

    def add_connected_qps(self, **attributes: Unpack[QPChanges]) -> None:
        self.add_qps()
        self.fabric.connect(self.qp, self.peer, **attributes)

    def saw(self, kind: type[events.TraceEvent], /, **fields: Any) -> int:
        """How many such events there have been since the lesson began."""
        return len(self.fabric.trace.of(kind, **fields))

    def polled(self, qp: QueuePair, status: str = "SUCCESS", **fields: Any) -> int:
        return self.saw(events.CompletionPolled, host=str(qp.device), qp=qp.qp_num, status=status, **fields)

    def entered(self, qp: QueuePair, state: str) -> int:
        return self.saw(events.QPStateChange, host=str(qp.device), qp=qp.qp_num, new=state)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Step:
    """`done` looks at the fabric. Once it holds, the learner reads the remark, the rule and what one vendor does."""

    task: str
    done: Callable[[Scene], object]
    hint: str = ""
    answer: str = ""
    remark: str = ""
    specification: str = ""
    vendor: str = ""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Lesson:
    title: str
    introduction: str
    set_up: Callable[[Scene], object]
    steps: Sequence[Step]

    def __post_init__(self) -> None:
        if not self.steps:
            raise InputError(f"the lesson {self.title!r} has no steps")
