"""What moves a port, and what passes it in each state, found by trying it."""

import contextlib
import itertools
from collections.abc import Callable, Iterator

from .._engine.enums import PortState, QPType
from ..device.node import write_state
from ..fabric import Fabric, Host
from ..render.states import ANY, DiagramState, Machine, Move
from ..verbs import GRH_SIZE, QueuePair

# A LID-routed SMP that firmware leaves to the host, since it is a GetResp. To a UD QP it is just bytes.
_ANSWER = bytes([1, 1, 1, 0x81]).ljust(256, b"\0")


def _new_qp(host: Host, qp_type: QPType) -> QueuePair:
    context = host.open()
    return context.alloc_pd().create_qp(qp_type, send_cq=context.create_cq(4))


class _PortProbe:
    """Two hosts that a subnet manager has left, with the link of `near` taken back to a given state."""

    def __init__(self, fabric: Fabric, state: PortState, profile: str) -> None:
        self._fabric = fabric
        self.near, self._far = (fabric.add_host(name, profile=profile) for name in ("near", "far"))
        qp_types = (QPType.UD, QPType.SMI)
        self._qps = {kind: _new_qp(*kind) for kind in itertools.product((self.near, self._far), qp_types)}
        for qp_type in qp_types:
            fabric.connect(self._qps[self.near, qp_type], self._qps[self._far, qp_type], qkey=0)
        fabric.sm.stop()
        self.cut()
        if state >= PortState.INIT:
            self.plug()
        for step in (PortState.ARMED, PortState.ACTIVE):
            if state >= step:
                self.set_state(step)

    def cut(self) -> None:
        self.near.link.down()

    def plug(self) -> None:
        self.near.link.up()
        self._fabric.run_until_idle()

    def set_state(self, state: PortState) -> None:
        """The switch's end is always as far up as it can go, so that only the host's end decides what passes."""
        for port in self.near.link.ends:
            for step in [state] if port is self.near.port else [PortState.ARMED, PortState.ACTIVE]:
                write_state(port, step)

    def _carries(self, qp_type: QPType, source: Host, target: Host) -> bool:
        sender, receiver = self._qps[source, qp_type], self._qps[target, qp_type]
        receiver.post_recv(receiver.pd.reg_mr(GRH_SIZE + len(_ANSWER)))
        destination = sender.pd.create_ah(target.port.lid).remote(receiver.qp_num, 0)
        sender.post_send(sender.pd.reg_mr(bytearray(_ANSWER)), to=destination)
        self._fabric.run_until_idle()
        return bool(receiver.send_cq.pending)

    def data_out(self) -> bool:
        return self._carries(QPType.UD, self.near, self._far)

    def data_in(self) -> bool:
        return self._carries(QPType.UD, self._far, self.near)

    def smps(self) -> bool:
        return self._carries(QPType.SMI, self._far, self.near)


@contextlib.contextmanager
def _trial(state: PortState, profile: str) -> Iterator[_PortProbe]:
    with Fabric(silence="all") as fabric:
        yield _PortProbe(fabric, state, profile)


_PROBES = {"SMPs": _PortProbe.smps, "data in": _PortProbe.data_in, "data out": _PortProbe.data_out}
_STIMULI: dict[str, Callable[[_PortProbe], object]] = {
    "the link trains": _PortProbe.plug,
    "the SM arms it": lambda trial: trial.set_state(PortState.ARMED),
    "the SM activates it": lambda trial: trial.set_state(PortState.ACTIVE),
    "data arrives": _PortProbe.data_in,
    "the link is lost": _PortProbe.cut,
}


def observe_port(profile: str) -> Machine:
    states = []
    causes: dict[tuple[PortState, PortState], list[str]] = {}
    for state in PortState:
        facts = []
        for name, probe in _PROBES.items():
            with _trial(state, profile) as trial:
                facts.append((name, "pass" if probe(trial) else "dropped"))
        states.append(DiagramState(state.name, tuple(facts)))
        for cause, stimulus in _STIMULI.items():
            with _trial(state, profile) as trial:
                stimulus(trial)
                if (end := trial.near.port.state) is not state:
                    causes.setdefault((state, end), []).append(cause)

    def origin(end: PortState, start: PortState) -> str:
        from_all = all(causes.get((other, end)) == causes[start, end] for other in PortState if other is not end)
        return ANY if from_all else start.name

    moves = (Move(origin(end, start), end.name, cause=" or ".join(words)) for (start, end), words in causes.items())
    return Machine("Port", tuple(states), tuple(dict.fromkeys(moves)), len(states))
