"""Random verb sequences, against a model of the QP rules that shares nothing with the engine."""

import errno

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from transport.rig import REMOTE, End, outcomes

import hca_emu as hca
from hca_emu import QPState, QPType

# From, to, the types that the row is for, and attributes. A star marks those that are required.
TABLE = """
RESET INIT  RC UC UD: *pkey_index *port_num
RESET INIT  RC UC: *access
RESET INIT  UD: *qkey
INIT  INIT  RC UC UD: pkey_index port_num
INIT  INIT  RC UC: access
INIT  INIT  UD: qkey
INIT  RTR   UD: pkey_index qkey
INIT  RTR   RC UC: *av *path_mtu *dest_qp_num *rq_psn alt_path access pkey_index
INIT  RTR   RC: *max_dest_rd_atomic *min_rnr_timer
RTR   RTS   UD: *sq_psn cur_state qkey
RTR   RTS   RC UC: *sq_psn cur_state alt_path access path_mig_state
RTR   RTS   RC: *timeout *retry_cnt *rnr_retry *max_rd_atomic min_rnr_timer
RTS   RTS   UD: cur_state qkey
RTS   RTS   RC UC: cur_state alt_path access path_mig_state
RTS   RTS   RC: min_rnr_timer
SQD   RTS   UD: cur_state qkey
SQD   RTS   RC UC: cur_state alt_path access path_mig_state
SQD   RTS   RC: min_rnr_timer
RTS   SQD   RC UC UD: en_sqd_async_notify
SQD   SQD   UD: pkey_index qkey
SQD   SQD   RC UC: av alt_path access pkey_index path_mig_state
SQD   SQD   RC: port_num timeout retry_cnt rnr_retry max_rd_atomic max_dest_rd_atomic min_rnr_timer
SQE   RTS   UD: cur_state qkey
SQE   RTS   UC: cur_state access
"""
DEPTH = 4
TYPES = [QPType.RC, QPType.UC, QPType.UD]
NAMES = sorted({name.strip("*") for row in TABLE.strip().splitlines() for name in row.split(":")[1].split()})
CLIMB = {"RESET": "INIT", "INIT": "RTR", "RTR": "RTS", "SQD": "RTS", "SQE": "RTS", "RTS": "RTS", "ERR": "RESET"}


def masks(qp_type, start, end):
    """The required and the allowed attributes of a move, or None if there is no such move."""
    if end == "RESET" or (end == "ERR" and start != "RESET"):
        return set(), set()
    rows = [row.split(":") for row in TABLE.strip().splitlines()]
    words = [
        w for head, tail in rows if head.split()[:2] == [start, end] and qp_type.name in head for w in tail.split()
    ]
    return ({w[1:] for w in words if w[0] == "*"}, {w.strip("*") for w in words}) if words else None


def values_for(end, state):
    """Attributes that connect a QP to itself."""
    lid = end.host.port.lid
    return {
        **dict.fromkeys(NAMES, 0),
        **dict.fromkeys(["port_num", "qkey", "max_rd_atomic", "max_dest_rd_atomic", "min_rnr_timer"], 1),
        "access": REMOTE,
        "av": lid,
        "alt_path": hca.AlternatePath(hca.AddressVector(lid)),
        "path_mtu": 1024,
        "dest_qp_num": end.qp.qp_num,
        "timeout": 14,
        "cur_state": QPState[state],
    }


class QueuePairRules(RuleBasedStateMachine):
    @initialize(qp_type=st.sampled_from(TYPES), steps=st.integers(0, 3))
    def create(self, qp_type, steps):
        self.fabric, self.type = hca.Fabric(), qp_type
        self.end = End(self.fabric.add_host(), qp_type, size=64, max_send_wr=DEPTH, max_recv_wr=DEPTH)
        self.qp, self.next_id = self.end.qp, 0
        self.reset()
        for _ in range(steps):
            self.climb()

    def teardown(self):
        if hasattr(self, "fabric"):
            self.fabric.close()

    def reset(self):
        self.state = "RESET"
        self.waiting_sends, self.waiting_receives = [], []
        self.send_cq, self.recv_cq = [], []
        self.send_slots = []  # ids of requests whose slots are not yet free

    def run_model(self):
        while self.waiting_sends and self.state in ("RTS", "SQE", "ERR"):
            wr_id, kind, signaled = self.waiting_sends.pop(0)
            if self.state != "RTS":
                self.send_cq.append((wr_id, "WR_FLUSH_ERR"))
            elif kind == "bad key":
                self.send_cq.append((wr_id, "LOC_PROT_ERR"))
                self.state = "ERR" if self.type is QPType.RC else "SQE"
            elif not self.waiting_receives and self.type is QPType.RC:
                self.send_cq.append((wr_id, "RNR_RETRY_EXC_ERR"))
                self.state = "ERR"
            else:
                self.recv_cq += [(self.waiting_receives.pop(0), "SUCCESS")] if self.waiting_receives else []
                self.send_cq += [(wr_id, "SUCCESS")] * signaled
        if self.state == "ERR":
            self.recv_cq += [(wr_id, "WR_FLUSH_ERR") for wr_id in self.waiting_receives]
            self.waiting_receives = []
        self.fabric.run_until_idle()

    def modify(self, end, names):
        move, before, values = masks(self.type, self.state, end), self.qp.query(), values_for(self.end, self.state)
        changes = {name: values[name] for name in names}
        if move and move[0] <= names <= move[1]:
            self.qp.modify(state=QPState[end], **changes)
            self.state = end
            if end == "RESET":
                self.reset()
            self.run_model()
            return
        with pytest.raises(hca.TransitionError) as refusal:
            self.qp.modify(state=QPState[end], **changes)
        assert (refusal.value.errno, self.qp.query()) == (errno.EINVAL, before)
        if move:
            assert (set(refusal.value.missing), set(refusal.value.forbidden)) == (move[0] - names, names - move[1])

    @rule()
    def climb(self):
        self.modify(CLIMB[self.state], masks(self.type, self.state, CLIMB[self.state])[0])

    @rule(end=st.sampled_from([state.name for state in QPState]), toggled=st.sets(st.sampled_from(NAMES), max_size=2))
    def try_any_move(self, end, toggled):
        self.modify(end, (masks(self.type, self.state, end) or [set()])[0] ^ toggled)

    def post(self, verb, error):
        self.next_id += 1
        if error:
            with pytest.raises(hca.PostError) as refusal:
                verb(self.next_id)
            assert refusal.value.errno == error
        else:
            verb(self.next_id)
        return not error

    @rule(kind=st.sampled_from(["good"] * 4 + ["bad key"]), signaled=st.booleans())
    def post_send(self, kind, signaled):
        data = self.end.mr[:8] if kind == "good" else hca.SGE(self.end.mr.iova, 8, 0xBAD00)
        to = self.end.to(self.end, 1) if self.type is QPType.UD else None
        full = errno.ENOMEM * (len(self.send_slots) == DEPTH)
        error = errno.EINVAL if self.state in ("RESET", "INIT", "RTR") else full
        if self.post(lambda wr_id: self.qp.post_send(data, to=to, wr_id=wr_id, signaled=signaled), error):
            self.send_slots.append(self.next_id)
            self.waiting_sends.append((self.next_id, kind, signaled))
            self.run_model()

    @rule()
    def post_recv(self):
        full = errno.ENOMEM * (len(self.waiting_receives) + len(self.recv_cq) == DEPTH)
        # Hardware may free a receive slot when it completes or when that is polled.
        if full and self.recv_cq:
            return
        error = errno.EINVAL if self.state == "RESET" else full
        if self.post(lambda wr_id: self.qp.post_recv(self.end.mr, wr_id=wr_id), error):
            self.waiting_receives.append(self.next_id)
            self.run_model()

    @precondition(lambda self: self.send_cq or self.recv_cq)
    @rule(limit=st.integers(1, DEPTH))
    def poll(self, limit):
        assert outcomes(self.end.send_cq.poll(limit)) == self.send_cq[:limit]
        assert outcomes(self.end.recv_cq.poll(limit)) == self.recv_cq[:limit]
        newest = max((wr_id for wr_id, _ in self.send_cq[:limit]), default=0)
        self.send_slots = [wr_id for wr_id in self.send_slots if wr_id > newest]
        del self.send_cq[:limit], self.recv_cq[:limit]

    @invariant()
    def agrees(self):
        assert self.qp.state.name == self.state
        assert (self.end.send_cq.pending, self.end.recv_cq.pending) == (len(self.send_cq), len(self.recv_cq))
        assert self.qp.status().sends_queued == len(self.send_slots)


TestQueuePairRules = QueuePairRules.TestCase
TestQueuePairRules.settings = settings(max_examples=150, stateful_step_count=40, derandomize=True, deadline=None)


@pytest.mark.parametrize("qp_type", TYPES)
def test_every_cell_of_the_table_is_as_in_the_model(qp_type):
    for start in QPState:
        for end in QPState:
            ours = hca.transition_keywords(qp_type, start, end)
            assert (ours and (set(ours[0]), set(ours[0] + ours[1]))) == masks(qp_type, start.name, end.name)
