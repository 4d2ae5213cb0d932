"""Whatever the fabric does to packets, RC delivers each message once, whole and in order, or fails as it should."""

import itertools
from typing import NamedTuple

from hypothesis import given, settings
from hypothesis import strategies as st
from transport.rig import BLANK, ends, pattern, statuses

import hca_emu as hca

SLOT = 8192  # each request has this much of each side's memory to itself
GAP = 7  # between the pieces of a scatter list


class Request(NamedTuple):
    kind: str
    size: int
    local_cuts: list
    remote_cuts: list


cuts = st.lists(st.integers(0, 6000), max_size=3)
kinds = st.sampled_from(["send", "write", "write with imm", "read", "add"])
requests = st.builds(Request, kinds, st.integers(0, 6000) | st.sampled_from([0, 256, 1024, 4096]), cuts, cuts)
chances = st.sampled_from([0, 0.02, 0.1, 0.3])


def pieces(start, size, cuts):
    edges = [0, *sorted(min(cut, size) for cut in cuts), size]
    return [slice(start + a + i * GAP, start + b + i * GAP) for i, (a, b) in enumerate(itertools.pairwise(edges))]


def scatter(memory, parts, data):
    for part in parts:
        memory[part], data = data[: part.stop - part.start], data[part.stop - part.start :]


def post(a, b, number, request):
    """Post it, and return where it may write: the end, the pieces, and what they must hold if it succeeds."""
    start, data = SLOT * (number + 1), pattern(request.size, number)
    local, whole = pieces(start, request.size, request.local_cuts), [slice(start, start + request.size)]
    sges = [a.mr[part] for part in local]
    if request.kind == "read":
        b.fill(data, at=start)
        a.qp.post_read(sges, b.mr.remote(start), wr_id=number)
        return a, local, data
    if request.kind == "add":
        a.qp.post_fetch_add(a.mr[start : start + 8], b.mr.remote(0), 1, wr_id=number)
        return a, [slice(start, start + 8)], None
    scatter(a.memory, local, data)
    if request.kind == "send":
        remote = pieces(start, request.size, request.remote_cuts)
        b.qp.post_recv([b.mr[part] for part in remote], wr_id=number)
        a.qp.post_send(sges, wr_id=number, imm=number)
        return b, remote, data
    if request.kind == "write with imm":
        b.qp.post_recv(wr_id=number)
    a.qp.post_write(sges, b.mr.remote(start), wr_id=number, imm=number if request.kind == "write with imm" else None)
    return b, whole, data


@settings(max_examples=400, derandomize=True, deadline=None)
@given(
    plan=st.lists(requests, min_size=1, max_size=12),
    seed=st.integers(0, 2**32),
    impairment=st.fixed_dictionaries({"loss": chances, "duplication": chances, "delay": chances}),
    max_delay=st.sampled_from([1e-6, 1e-4, 1e-2]),
    path=st.fixed_dictionaries(
        {
            "path_mtu": st.sampled_from([256, 512, 1024, 4096]),
            "sq_psn": st.sampled_from([0, 0xFFFFF0, 0x7FFFF8]),
            "retry_cnt": st.sampled_from([0, 2, 7, 7]),
            "timeout": st.sampled_from([3, 8, 14]),
            "max_rd_atomic": st.sampled_from([1, 4, 16]),
        }
    ),
)
def test_rc_delivers_once_whole_and_in_order_or_runs_out_of_retries(plan, seed, impairment, max_delay, path):
    with hca.Fabric(seed=seed) as fabric:
        a, b = ends(fabric, size=SLOT * (len(plan) + 1))
        fabric.connect(a.qp, b.qp, **path)
        fabric.impair(**impairment, max_delay=max_delay)
        b.fill(bytes(8))
        effects = [post(a, b, number, request) for number, request in enumerate(plan)]
        expected = {end: bytearray(end.memory) for end in (a, b)}
        sent, received = a.sent(), b.received()

        done = sum(wc.ok for wc in sent)
        assert [wc.wr_id for wc in sent] == list(range(len(plan)))
        assert statuses(sent) == (["SUCCESS"] * done + ["RETRY_EXC_ERR"] + ["WR_FLUSH_ERR"] * len(plan))[: len(plan)]
        assert done == len(plan) or impairment["loss"] or impairment["delay"]
        assert b.qp.state is hca.QPState.RTS

        # A message may have arrived although its ACK did not.
        messages = [number for number, request in enumerate(plan) if request.kind in ("send", "write with imm")]
        arrived = [wc.wr_id for wc in received]
        assert arrived == messages[: len(arrived)]
        assert set(arrived) >= {number for number in messages if number < done}
        assert all(wc.ok and (wc.imm, wc.byte_len) == (wc.wr_id, plan[wc.wr_id].size) for wc in received)

        adds = [number for number, request in enumerate(plan) if request.kind == "add"]
        assert sum(number < done for number in adds) <= b.memory[0] <= len(adds)
        expected[b][0] = b.memory[0]
        for number, (end, parts, data) in enumerate(effects):
            if data is None:
                data = adds.index(number).to_bytes(8, "little")
            if number >= done and number not in arrived:
                held = b"".join(end.memory[part] for part in parts)
                assert all(byte in (wanted, BLANK) for byte, wanted in zip(held, data, strict=True))
                data = held
            scatter(expected[end], parts, data)
        assert (a.memory, b.memory) == (expected[a], expected[b])


def lossy_run(seed):
    with hca.Fabric(seed=seed) as fabric:
        a, b = ends(fabric)
        fabric.connect(a.qp, b.qp, path_mtu=256)
        fabric.impair(loss=0.05, duplication=0.05, delay=0.05)
        a.qp.post_write(a.mr, b.mr.remote())
        return statuses(a.send_cq.wait()), fabric.now_ns, a.qp.status()


def test_a_seed_decides_every_loss():
    assert lossy_run(1) == lossy_run(1) != lossy_run(2)
    assert lossy_run(1)[0] == ["SUCCESS"]
    assert lossy_run(1)[2].retransmissions
