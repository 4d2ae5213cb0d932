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
        """Add host `a` with `pd`, `cq` and `qp`, and host `b` with `peer_pd`, `peer_cq` and `peer`.

        Both QPs are in RESET.
        """
        self.a, self.b = self.fabric.add_host("a"), self.fabric.add_host("b")
        self.pd, self.peer_pd = self.a.open().alloc_pd(), self.b.open().alloc_pd()
        self.cq, self.peer_cq = self.pd.context.create_cq(16), self.peer_pd.context.create_cq(16)
        self.qp = self.pd.create_qp(qp_type, send_cq=self.cq, max_send_wr=8, max_recv_wr=8)
        self.peer = self.peer_pd.create_qp(qp_type, send_cq=self.peer_cq, max_send_wr=8, max_recv_wr=8)

    def add_connected_qps(self, **attributes: Unpack[QPChanges]) -> None:
        """Call `add_qps`, and connect its two RC QPs. Keywords are those of `fabric.connect`."""
        self.add_qps()
        self.fabric.connect(self.qp, self.peer, **attributes)

    def saw(self, kind: type[events.TraceEvent], /, **fields: Any) -> int:
        """Count the trace events of this type, with these fields, since the set-up."""
        return len(self.fabric.trace.of(kind, **fields))

    def polled(self, qp: QueuePair, status: str = "SUCCESS", **fields: Any) -> int:
        """Count the completions of `qp`, with this status and these fields, that have been polled since the set-up."""
        return self.saw(events.CompletionPolled, host=str(qp.device), qp=qp.qp_num, status=status, **fields)

    def entered(self, qp: QueuePair, state: str) -> int:
        """Count how often `qp` has entered a state, such as "RTR", since the set-up."""
        return self.saw(events.QPStateChange, host=str(qp.device), qp=qp.qp_num, new=state)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Step:
    """One task of a lesson.

    Attributes:
        task: What the learner is asked to do.
        done: Takes the scene, and says whether the task is done.
        hint: What the command `hint` prints.
        answer: Statements that do the task, which the command `answer` prints.
        remark: Printed once the step is done.
        specification: What the specification requires, printed after the remark.
        vendor: What one vendor does, printed last.
    """

    task: str
    done: Callable[[Scene], object]
    hint: str = ""
    answer: str = ""
    remark: str = ""
    specification: str = ""
    vendor: str = ""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Lesson:
    """A lesson. Its file sets `LESSON` to one, and `hca-emu learn FILE` takes it.

    Attributes:
        title: Its title.
        introduction: The text that comes before the first step.
        set_up: Takes the `Scene`. Each attribute that it sets there is a variable for the learner.
        steps: The steps, in order.

    Raises:
        InputError: It has no steps.
    """

    title: str
    introduction: str
    set_up: Callable[[Scene], object]
    steps: Sequence[Step]

    def __post_init__(self) -> None:
        if not self.steps:
            raise InputError(f"the lesson {self.title!r} has no steps")
