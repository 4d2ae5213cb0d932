"""What a QP does in each state, found by trying it."""

import contextlib
import errno
from collections.abc import Callable, Iterator

from .._engine.enums import QPState, QPType, WCStatus
from .._engine.rules import WAY_UP, transition_keywords
from ..errors import PostError
from ..fabric import Fabric
from ..fabric.connect import DEFAULT_QKEY, PEER_TYPES
from ..render.states import DiagramState, Machine, Move, qp_machine
from ..verbs import SGE, BaseQP, Context, Destination, QueuePair


class _ProbedQP:
    """A QP, and whatever holds its receives."""

    def __init__(self, context: Context, qp_type: QPType) -> None:
        self.pd = context.alloc_pd()
        self.sends, self.receives = context.create_cq(8), context.create_cq(8)
        self.region = self.pd.reg_mr(256)
        self.qp: BaseQP
        self.post_recv: Callable[[SGE], None]
        self.srq_num = 0
        if qp_type is QPType.XRC_RECV:
            domain = context.open_xrcd()
            srq = self.pd.create_srq(4, xrcd=domain, cq=self.receives)
            self.qp, self.post_recv, self.srq_num = domain.create_qp(), srq.post_recv, srq.number
        else:
            self.qp = qp = self.pd.create_qp(qp_type, send_cq=self.sends, recv_cq=self.receives)
            self.post_recv = qp.post_recv

    def send(self, peer: "_ProbedQP", data: SGE) -> None:
        assert isinstance(self.qp, QueuePair)
        to: Destination | None = None
        if self.qp.type is QPType.UD:
            to = self.pd.create_ah(peer.qp.device.port(1).lid).remote(peer.qp.qp_num, DEFAULT_QKEY)
        self.qp.post_send(data, to=to, srq_num=peer.srq_num)

    @property
    def bad_memory(self) -> SGE:
        return self.region[:64]._replace(lkey=~self.region.lkey & 0xFFFF_FFFF)


class _QPProbe:
    """A QP in a given state, whose peer is ready."""

    def __init__(self, fabric: Fabric, qp_type: QPType, state: QPState, profile: str) -> None:
        peer_type = PEER_TYPES.get(qp_type, qp_type)
        self._run_until_idle = fabric.run_until_idle
        self.near = _ProbedQP(fabric.add_host("near", profile=profile).open(), qp_type)
        self._far = _ProbedQP(fabric.add_host("far", profile=profile).open(), peer_type)
        fabric.connect(self.near.qp, self._far.qp)
        if state is QPState.SQE:
            self.fail_send()
        elif state in (QPState.SQD, QPState.ERR):
            self.near.qp.modify(state=state)
        else:
            self._reset_and_raise_to(state)

    def _reset_and_raise_to(self, goal: QPState) -> None:
        qp = self.near.qp
        attributes = qp.query()
        qp.modify(state=QPState.RESET)
        for state in WAY_UP[1 : goal + 1]:
            needs, _ = transition_keywords(qp.type, qp.state, state) or ([], [])
            qp.modify(state=state, **{name: getattr(attributes, name) for name in needs})

    def _outcome(self, post: Callable[[], None], done: Callable[[], list[WCStatus]]) -> str:
        try:
            post()
        except PostError as refusal:
            return errno.errorcode[refusal.errno or 0]
        self._run_until_idle()
        return {(): "queued", (WCStatus.SUCCESS,): "sent", (WCStatus.WR_FLUSH_ERR,): "flushed"}[tuple(done())]

    def post_recv(self) -> str:
        near = self.near
        return self._outcome(lambda: near.post_recv(near.region[:]), lambda: [wc.status for wc in near.receives.poll()])

    def post_send(self) -> str:
        near, far = self.near, self._far
        far.post_recv(far.region[:])
        return self._outcome(lambda: near.send(far, near.region[:8]), lambda: [wc.status for wc in near.sends.poll()])

    def incoming(self, into: SGE | None = None) -> str:
        with contextlib.suppress(PostError):
            self.near.post_recv(into or self.near.region[:])
        self._far.send(self.near, self._far.region[:8])
        self._run_until_idle()
        return "received" if any(wc.ok for wc in self.near.receives.poll()) else "dropped"

    def fail_send(self) -> None:
        self.near.send(self._far, self.near.bad_memory)
        self.near.sends.wait()

    def fail_receive(self) -> None:
        self.incoming(self.near.bad_memory)


@contextlib.contextmanager
def _trial(qp_type: QPType, state: QPState, profile: str) -> Iterator[_QPProbe]:
    with Fabric(silence="all") as fabric:
        yield _QPProbe(fabric, qp_type, state, profile)


def observe_qp(qp_type: QPType, profile: str) -> Machine:
    sends, receives = qp_type is not QPType.XRC_RECV, qp_type is not QPType.XRC_SEND
    applies = {_QPProbe.post_recv: sends and receives, _QPProbe.post_send: sends, _QPProbe.incoming: receives}
    probes = [probe for probe in applies if applies[probe]]
    failures = {"a send": _QPProbe.fail_send} if sends else {}
    failures |= {"a receive": _QPProbe.fail_receive} if receives else {}

    def fact(state: DiagramState, probe: Callable[[_QPProbe], str]) -> tuple[str, str]:
        with _trial(qp_type, QPState[state.name], profile) as trial:
            return probe.__name__, probe(trial)

    causes: dict[QPState, list[str]] = {}
    for cause, failure in failures.items():
        with _trial(qp_type, QPState.RTS, profile) as trial:
            failure(trial)
            causes.setdefault(trial.near.qp.state, []).append(cause)
    causes.pop(QPState.RTS, None)

    machine = qp_machine(qp_type)
    with _trial(qp_type, QPState.RTS, profile) as trial:
        absent = set() if trial.near.qp.device.profile.sqd else {QPState.SQD.name}
    states = [state for state in machine.states if state.name not in absent]
    moves = [move for move in machine.moves if not absent & {move.start, move.end}]
    moves += [Move(QPState.RTS.name, end.name, cause=f"{' or '.join(words)} fails") for end, words in causes.items()]
    return machine._replace(
        states=tuple(state._replace(facts=tuple(fact(state, probe) for probe in probes)) for state in states),
        moves=tuple(moves),
    )
