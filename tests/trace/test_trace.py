import json
import os
import subprocess
import sys
import tracemalloc

import pytest
from click.testing import CliRunner
from endpoints import End, connected
from pyverbs_endpoint import connected_pair

import hca_emu as hca
from hca_emu import events
from hca_emu.cli import main


def exchange(a, b, rounds, size=5000):
    for wr_id in range(rounds):
        b.qp.post_recv(b.mr, wr_id=wr_id)
        a.qp.post_send(a.mr[:size], wr_id=wr_id)
        yield a.cq.wait() + b.cq.wait(), a.host.fabric.now_ns


def test_a_message_is_told_from_its_post_to_its_poll(fabric):
    a, b = connected(fabric)
    fabric.trace.clear()
    b.qp.post_recv(b.mr[16:], wr_id=1)
    a.qp.post_send(a.mr[8:5008], wr_id=2)
    line = sys._getframe().f_lineno - 1
    a.cq.wait()
    assert [(event.host, event.type) for event in fabric.trace] == [
        *[("b", "posted"), ("a", "posted"), ("a", "sent"), ("b", "delivered"), ("b", "queued")],
        *[("b", "sent"), ("a", "delivered"), ("a", "queued"), ("a", "polled")],
    ]
    [post] = fabric.trace.of(events.Posted, host="a")
    assert (post.wr_id, post.lkey, post.offset, post.length) == (2, a.mr.lkey, 8, 5000)
    assert post.place == f"test_trace.py:{line}"
    [sent] = fabric.trace.of(events.PacketSent, kind="SEND")
    assert (sent.count, sent.dlid, sent.dest_qp) == (2, b.host.port.lid, b.qp.qp_num)
    assert fabric.trace.of(events.PacketDelivered, id=sent.id)[0].qp == b.qp.qp_num
    assert fabric.trace.of(events.CompletionQueued, host="b")[0].wr_id == 1


def test_a_loss_shows_its_fault_its_cause_and_the_retry(fabric):
    a, b = connected(fabric)
    fabric.faults.drop(kind="write", nth=1)
    a.qp.post_write(b"x", b.mr.remote())
    a.cq.wait()
    [fault], [drop], [retry] = (fabric.trace.of(k) for k in (events.FaultFired, events.PacketDropped, events.Retry))
    assert (fault.id, drop.cause) == (drop.id, "DROPPED_BY_RULE")
    assert (retry.reason, retry.attempt, retry.explanation) == ("timeout", 1, drop.explanation)
    assert [sent.retry for sent in fabric.trace.of(events.PacketSent, kind="WRITE")] == [False, True]


def test_a_failure_is_explained_in_its_completion_state_change_and_event(fabric):
    a, _ = connected(fabric)
    a.qp.post_write(b"x", hca.RemoteAddress(0, 0x77))
    [wc] = a.cq.wait()
    [polled] = fabric.trace.of(events.CompletionPolled)
    assert polled.status == "REM_ACCESS_ERR"
    assert polled.explanation.partition("Why")[2] == wc.explain().partition("Why")[2]
    assert [change.new for change in fabric.trace.of(events.QPStateChange, host="b")] == ["INIT", "RTR", "RTS", "ERR"]
    assert "0x77" in fabric.trace.of(events.AsyncEventRaised, event="QP_ACCESS_ERR")[0].explanation


def test_control_verbs_refusals_pools_ports_and_the_kernel_log(fabric):
    end = End(fabric, "a")
    with pytest.raises(hca.TransitionError):
        end.qp.modify(state=hca.QPState.RTS)
    with pytest.raises(hca.PostError):
        end.qp.post_recv(end.mr)
    end.qp.close()
    end.host.log.write("<hello>")
    end.host.link.down()
    trace = fabric.trace
    assert trace.of(events.VerbCall, verb="create_cq")[0].result == str(end.cq)
    assert trace.of(events.VerbCall, verb="modify_qp")[0].arguments == {"state": "RTS"}
    assert [(event.verb, event.errno) for event in trace.of(events.Refused)] == [
        ("modify_qp", "EINVAL"),
        ("post_recv", "EINVAL"),
    ]
    assert [event.used for event in trace.of(events.PoolChange, pool="QPs")] == [1, 0]
    assert [event.state for event in trace.of(events.PortStateChange, host="a")] == ["INIT", "ARMED", "ACTIVE", "DOWN"]
    assert trace.of(events.KernelLogLine)[-1].text == "<hello>"


def test_mads_are_decoded(fabric):
    a, b = fabric.add_host("a"), fabric.add_host("b")
    a.sa.query(hca.mad.Method.GET, hca.sa.PathRecord(sgid=a.port.gid, dgid=b.port.gid))
    fabric.run_until_idle()
    query, answer = fabric.trace.of(events.MadSent)
    assert (query.name, answer.name) == ("SA Get(PathRecord)", "SA GetResp(PathRecord)")
    assert (answer.tid, answer.fields["dlid"], answer.fields["dgid"]) == (query.tid, b.port.lid, b.port.gid.hex())


@pytest.mark.parametrize("loss", [0, 0.2])
def test_recording_changes_neither_what_happens_nor_when(loss, tmp_path):
    def run(**options):
        with hca.Fabric(seed=3, **options) as fabric:
            a, b = connected(fabric, path_mtu=256, timeout=8)
            fabric.impair(loss=loss / 4, duplication=loss, delay=loss)
            return list(exchange(a, b, 20)), a.qp.status()

    assert run() == run(trace=True) == run(trace=tmp_path / "t.jsonl", pcap=tmp_path / "t.pcap")


_PROGRAM = """
import sys, hca_emu as hca
hca.load_shim()
from endpoints import End
from pyverbs_endpoint import connected_pair
with hca.Fabric(seed=5, trace=sys.argv[1]) as fabric:
    fabric.impair(loss=0.1)
    a, b = End(fabric, "c"), End(fabric, "d")
    fabric.connect(a.qp, b.qp, path_mtu=256)
    a.qp.post_write(a.mr, b.mr.remote())
    a.cq.wait()
    x, y = connected_pair(fabric)
    y.post_recv()
    x.post_send(b"hello")
    x.post(1 << 20)
    fabric.run_until_idle()
"""


def test_a_seed_gives_the_same_bytes_in_another_process_even_with_pyverbs(tmp_path):
    for name in "12":
        environment = os.environ | {"PYTHONHASHSEED": name, "PYTHONPATH": os.pathsep.join(sys.path)}
        subprocess.run([sys.executable, "-c", _PROGRAM, tmp_path / name], env=environment, check=True)
    assert (tmp_path / "1").read_bytes() == (tmp_path / "2").read_bytes()
    assert "bytes at <address>" in (tmp_path / "1").read_text()


def test_pyverbs_code_is_traced_with_its_lines(fabric):
    _, receiver = connected_pair(fabric)
    receiver.post_recv(offset=8)
    [post] = fabric.trace.of(events.Posted)
    assert (post.offset, post.place.partition(":")[0]) == (8, "pyverbs_endpoint.py")


def test_only_the_latest_are_kept_and_the_rest_are_counted():
    def run(keep):
        with hca.Fabric() as fabric:
            fabric.trace.start(keep=keep)
            list(exchange(*connected(fabric), 300))
        return list(fabric.trace)

    everything, (lost, *latest) = run(100_000), run(50)
    assert latest == everything[-50:]
    assert (type(lost), lost.count) == (events.Lost, len(everything) - 50)


def test_a_file_gets_every_event_of_one_huge_step_in_bounded_memory(tmp_path):
    with hca.Fabric() as fabric:
        a, b = connected(fabric, path_mtu=256)
        source, target = (end.pd.reg_mr(3 << 20, hca.Access.ALL) for end in (b, a))
        fabric.impair(delay=1e-12)
        fabric.trace.start(keep=10)
        fabric.trace.write(tmp_path / "t.jsonl")
        tracemalloc.start()
        a.qp.post_read(target, source.remote())
        a.cq.wait()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 2 << 20
    read = hca.read_trace(tmp_path / "t.jsonl")
    assert sum(event.type == "sent" for event in read) == 1 + (3 << 20) // 256


def test_a_trace_that_was_never_started_says_so():
    with hca.Fabric() as fabric, pytest.raises(RuntimeError, match="trace=True"):
        fabric.trace.tail()


def test_a_full_disk_is_reported_at_the_end():
    fabric = hca.Fabric(trace="/dev/full")
    assert all(wc.ok for wcs, _ in exchange(*connected(fabric), 200) for wc in wcs)
    with pytest.raises(OSError, match="cannot write the trace /dev/full: No space"):
        fabric.close()
    assert fabric.engine.closed


@pytest.fixture
def saved(tmp_path):
    path = tmp_path / "t.jsonl"
    with hca.Fabric(trace=path) as fabric:
        list(exchange(*connected(fabric), 2))
        fabric.trace.note('a "note"\nof two lines, \udcff and \u2028')
    return path, list(fabric.trace)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_reads_back_however_it_was_saved(saved, encoding):
    path, kept = saved
    path.write_bytes(("\n" + path.read_text() + "\n").replace("\n", "\r\n").encode(encoding))
    assert list(hca.read_trace(path)) == kept


def test_a_file_that_was_cut_short_ends_with_a_loss(saved):
    path, kept = saved
    path.write_bytes(path.read_bytes()[:-30])
    *read, last = hca.read_trace(path)
    assert (read, type(last)) == (kept[:-1], events.Lost)


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ('"version":1', '"version":2', "version 2"),
        ("hca-emu-trace", "other", "is not a trace"),
        ('"type":"polled"', '"type":"nope"', r"line \d+ of .* unknown type 'nope'"),
        ('"wr_id":0,', "", "posted event, lacks wr_id"),
        ('{"type":"sent"', "{oops", "not a JSON object"),
    ],
)
def test_a_bad_file_is_refused_with_the_reason(saved, old, new, complaint):
    path, _ = saved
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(ValueError, match=complaint):
        list(hca.read_trace(path))


def test_repro_writes_the_incident(tmp_path):
    path = tmp_path / "t.jsonl"
    assert CliRunner().invoke(main, ["repro", "ehca-port-race", "--trace", str(path)]).exit_code == 0
    assert json.loads(path.read_text().partition("\n")[0])["clock"] == "virtual"
    assert any("failed to modify QP" in event.text for event in hca.read_trace(path) if event.type == "log")
