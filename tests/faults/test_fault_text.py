import pytest
from transport.rig import End, pair, statuses

import hca_emu as hca
from hca_emu.host.pages import PageAllocationError

EVERY_KIND = [
    lambda faults: faults.fail("reg_mr", "EPERM", after=2, times=3, host="node0", program="python", instance=1),
    lambda faults: faults.pause("completion", 0.02, chance=0.5, at=1, until=2.5),
    lambda faults: faults.drop(mad="cm.REP", nth=1, src="node1"),
    lambda faults: faults.delay(1e-5, kind="ack,write", qp=196),
    lambda faults: faults.duplicate(0.5, mad=True),
    lambda faults: faults.corrupt(undetected=True, at_packet=3),
    lambda faults: faults.hold(transport="ud", at_mad="sa.PathRecord"),
    lambda faults: faults.partition("node0", ["node1"], one_way=True),
    lambda faults: faults.fail_send("REM_ACCESS_ERR", at_byte=4096),
    lambda faults: faults.fail_recv("LOC_LEN_ERR"),
    lambda faults: faults.flap("node0", 0.5, at_call=("post_send", 3)),
    lambda faults: faults.kill("node1", remove=True, at=9),
    lambda faults: faults.event("QP_FATAL", "node0", at=1, optional=True),
]


@pytest.mark.parametrize("add", EVERY_KIND)
def test_a_fault_prints_as_the_text_that_adds_it(fabric, add):
    fabric.add_host(), fabric.add_host()
    fault = add(fabric.faults)
    again = fabric.faults.add(str(fault))
    assert (type(again), again.options) == (type(fault), fault.options)
    for each in (fault, again):
        fabric.faults.excuse(each)


def test_text_may_be_typed_loosely(fabric):
    a, b = pair(fabric)
    fabric.sleep(5)
    fault = fabric.faults.add("  Fail-Send ibv_wc_rem_op_err  AT = +500ms chance=100% host=NODE0")
    ends = []
    for _ in range(2):
        a.qp.post_write(b"x", b.mr.remote())
        ends += statuses(a.sent())
        fabric.sleep(0.5)
    assert (ends, fault.fired) == (["SUCCESS", "REM_OP_ERR"], 1)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "there is no kind of fault ''"),
        ("dorp", "perhaps drop was meant"),
        ("fail", r"write `fail CALL \[ERRNO\]"),
        ("fail regmr", "perhaps reg_mr was meant"),
        ("fail reg_mr mad=cm", "it takes no 'mad'"),
        ("drop one_way", "it takes no 'one_way'"),
        ("delay soon", "SECONDS is 'soon', and must be a time"),
        ("delay nan", "must be a time"),
        ("drop nth=0", "nth is 0"),
        ("drop nth=1 nth=2", "nth is given twice"),
        ("drop chance=5", "fraction above 0 and up to 1"),
        ("drop host='node0", "a quote is not closed"),
        ("flap node7", "there is no host 'node7'"),
    ],
)
def test_bad_text_is_refused_and_adds_nothing(fabric, text, complaint):
    fabric.add_host()
    with pytest.raises(hca.Refusal, match=complaint):
        fabric.faults.add(text)
    assert not list(fabric.faults)


@pytest.mark.parametrize("kind", ["mpt", "mtt", "pinned", "pages"])
def test_a_failed_allocation_unwinds_its_verb(fabric, kind):
    host = fabric.add_host()
    pd = host.open().alloc_pd()
    before = host.device.pools.use(), host.process.pinned_pages
    fabric.faults.fail(f"alloc.{kind}", nth=1)
    with pytest.raises(hca.ExhaustedError, match=f"alloc.{kind}"):
        pd.reg_mr(1 << 16)
    assert (host.device.pools.use(), host.process.pinned_pages) == before
    pd.reg_mr(1 << 16)


def test_failed_pages_are_logged_as_a_real_shortage_is(fabric):
    host = fabric.add_host(profile="mlx4")
    context = host.open(process=host.kernel)
    fabric.faults.fail("alloc.pages", when=lambda call: call.arguments["amount"] > 1)
    with pytest.raises(PageAllocationError):
        context.create_cq(4096)
    assert "page allocation failure" in str(host.log)
    assert host.memory.used == 0


def test_a_pause_takes_virtual_time_before_a_call_or_after_a_completion(fabric):
    a, b = pair(fabric)
    fabric.faults.pause("post_send", 2)
    fabric.faults.pause("completion", 3)
    a.qp.post_write(b"x", b.mr.remote())
    posted = fabric.now
    a.sent()
    assert (round(posted), round(fabric.now)) == (2, 5)


def test_a_fault_picks_one_process_of_a_name(fabric):
    host = fabric.add_host()
    first, second = (host.add_process("a_rather_long_server_name") for _ in range(2))
    fabric.faults.add("fail open_device program=./bin/a_rather_long_server_name instance=2")
    End(host), host.open(process=first)
    with pytest.raises(hca.ExhaustedError):
        host.open(process=second)
