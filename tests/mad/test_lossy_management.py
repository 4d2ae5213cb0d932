"""Random use of rdma_cm while MADs are lost, doubled and late."""

from hypothesis import given, settings
from hypothesis import strategies as st
from management import PORT, leftovers, listener, watch

import hca_emu as hca
from hca_emu.core.cm import State
from hca_emu.core.rdmacm import CMEventType as Event
from hca_emu.core.rdmacm import PortSpace

ACTIONS = st.sampled_from(["connect", "connect", "connect", "look_up", "join", "disconnect", "close", "refuse_next"])
STEPS = st.lists(st.tuples(ACTIONS, st.integers(0, 8), st.sampled_from([0, 0, 1e-5, 1, 20])), min_size=8, max_size=30)
ENDINGS = {Event.ROUTE_ERROR, Event.REJECTED, Event.UNREACHABLE, Event.ESTABLISHED, Event.DISCONNECTED}


class Program:
    def __init__(self, host):
        self.host, self.channel, self.refusing = host, listener(host).channel, False
        datagrams = host.rdma_cm.listen(PORT, space=PortSpace.UDP)
        datagrams.migrate(self.channel)
        self.history = {}
        host.fabric.spawn(self.serve, daemon=True)

    def serve(self):
        while True:
            event = self.channel.get_event()
            cm_id = event.id
            self.history.setdefault(cm_id, []).append(event.type)
            if event.type is Event.ADDR_RESOLVED:
                cm_id.resolve_route()
            elif event.type is Event.ROUTE_RESOLVED:
                cm_id.create_qp()
                cm_id.connect()
            elif event.type is Event.CONNECT_REQUEST and cm_id.exchange.state is State.REQ_RECEIVED:
                cm_id.create_qp()
                (cm_id.reject if self.refusing else cm_id.accept)()
                self.refusing = False
            elif event.type is Event.DISCONNECTED:
                cm_id.disconnect()

    def connected(self):
        open_ids = (one for one in self.history if one.exchange and not one.closed)
        return [one for one in open_ids if one.exchange.state is State.ESTABLISHED]

    def do(self, action, number, peer):
        if action in ("connect", "look_up"):
            space = PortSpace.TCP if action == "connect" else PortSpace.UDP
            self.host.rdma_cm.create_id(self.channel, space).resolve_addr(peer.address, PORT)
        elif action == "join":
            cm_id = self.host.rdma_cm.create_id(self.channel, PortSpace.UDP)
            cm_id.bind(self.host.address)
            cm_id.join_multicast(f"239.0.0.{number % 2}")
        elif action == "refuse_next":
            self.refusing = True
        elif ids := self.connected() if action == "disconnect" else list(self.history):
            getattr(ids[number % len(ids)], action)()


def play(seed, loss, steps):
    with hca.Fabric(seed=seed) as fabric:
        programs = [Program(fabric.add_host()) for _ in range(3)]
        sent = watch(fabric)
        fabric.faults.drop(mad=True, chance=loss, optional=True)
        fabric.faults.duplicate(0.5, mad="cm", chance=0.1, optional=True)
        fabric.faults.delay(5, mad="cm", chance=0.1, optional=True)
        for action, number, pause in steps:
            programs[number % 3].do(action, number, programs[number // 3].host)
            fabric.sleep(pause)
        fabric.sleep(2000)
        fabric.faults.clear()
        check_outcomes(programs)
        for program in programs:
            for cm_id in list(program.channel.ids):
                cm_id.close()
        fabric.sleep(60)
        assert [leftovers(one.host) for one in programs] == [[one.channel] for one in programs]
        assert not fabric.sm.groups
        return [bytes(mad) for mad in sent]


def check_outcomes(programs):
    for program in programs:
        for cm_id, events in program.history.items():
            assert len(set(events)) == len(events), "an event came twice"
            if events[0] is Event.ADDR_RESOLVED and not cm_id.closed:
                assert ENDINGS & set(events), "an attempt never ended"
    connected = {(one.local, one.remote): one for program in programs for one in program.connected()}
    for (local, remote), cm_id in connected.items():
        if peer := connected.get((remote, local)):
            peer.qp.post_recv()
            cm_id.qp.post_send()
            assert [wc.ok for end in (cm_id, peer) for wc in end.qp.send_cq.wait()] == [True, True]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(seed=st.integers(0, 2**32), loss=st.sampled_from([0.05, 0.2, 0.4]), steps=STEPS)
def test_every_attempt_ends_and_nothing_leaks(seed, loss, steps):
    play(seed, loss, steps)


def test_the_same_seed_sends_the_same_mads():
    steps = [(action, number, 1e-5) for number in range(9) for action in ("connect", "join", "close", "disconnect")]
    assert play(1, 0.2, steps) == play(1, 0.2, steps) != play(2, 0.2, steps)
