import contextlib
import functools
import re

import pytest
from click.testing import CliRunner

import hca_emu as hca
from hca_emu.cli import main
from hca_emu.host.pages import MemoryState
from hca_emu.host.xen import XenDom0
from hca_emu.incidents import INCIDENTS

SRP, LUSTRE, RDS, XEN = NAMES = "srp-order4-qp", "lustre-qp-enomem", "rds-refill-fmr", "mthca-xen-oom"
REPORTED = {
    SRP: [
        "ib_srpt: Received SRP_LOGIN_REQ with i_port_id 0x0:",
        "page allocation failure: order:4, mode:0x40d0",
        "__kmalloc",
        "create_qp_common",
        "ib_srpt: ***ERROR***: failed to create_qp ret= -12",
        "rejected SRP_LOGIN_REQ because creating a new RDMA channel failed.",
        "ib_srpt: Rejecting login with reason 0x10001",
        "SRP LOGIN REJECTED, reason 0x00010001",
        "20 blocks of that size or more are free",
        "8 of the 8 earlier channels went on",
    ],
    LUSTRE: [
        "page allocation failure. order:0, mode:0x10d0",
        "mthca_buf_alloc",
        "kiblnd_create_conn()) Can't create QP: -12",
        "order:0, mode:0x10d0",
        "Can't create CQ: -12",
        "rejected: o2iblnd no resources",
        "client0 connected on attempt",
    ],
    RDS: [
        "RIP: mthca_arbel_map_phys_fmr",
        "kswapd0: page allocation failure. order:0, mode:0x22",
        "rds_ib_recv_refill",
        "       seq              14 !=              15",
        "     index               3  =               3\n        op               1  =               1",
        "bogus",
    ],
    XEN: [
        "RKey",
        "ib_rdma_lat invoked oom-killer: gfp_mask=0x0, order=0, oom_score_adj=0",
        "pagefault_out_of_memory",
        "Out of memory: Kill process 2453 (libvirtd) score 0 or sacrifice child",
        "Killed process 2450 (whoopsie)",
        "Killed process 2634 (sshd)",
        "BUG: Bad page map in process ib_rdma_lat  pte:00000200",
        "IPoIB works",
        "58 GiB free",
    ],
}


def run(name, **settings):
    return INCIDENTS[name].run(**settings)


@functools.cache
def printed(*arguments):
    result = CliRunner().invoke(main, ["repro", *arguments])
    assert result.exit_code == 0
    return result.output


@pytest.mark.parametrize("name", NAMES)
def test_the_reports_lines_come_in_order_and_then_what_is_known_and_what_is_not(name):
    output = printed(name)
    for line in [*REPORTED[name], "Established by the report", "Inferred"]:
        assert line in output
        output = output.partition(line)[2]


@pytest.mark.parametrize("name", NAMES)
def test_upstreams_fixes_leave_no_symptom(name):
    assert re.search("No failure", printed(name, "--fixed"))
    assert not re.search("allocation failure|Oops|oom-killer|bogus|Inferred", printed(name, "--fixed"))


@pytest.mark.parametrize(
    ("name", "verdict"), [(SRP, "refused"), (LUSTRE, "refused"), (RDS, "refused"), (XEN, "unexplained")]
)
def test_diagnose_reads_what_an_incident_logs(name, verdict, tmp_path):
    (tmp_path / "log").write_text(printed(name))
    output = CliRunner().invoke(main, ["diagnose", str(tmp_path / "log"), "--json"]).output
    assert set(re.findall(r'"verdict": "(\w+)"', output)) == {verdict}


@pytest.mark.parametrize("name", NAMES)
def test_every_knob_is_listed_and_refuses_what_is_out_of_range(name):
    for knob_name, knob in INCIDENTS[name].knobs.items():
        assert f"--set {knob_name}=" in printed()
        result = CliRunner().invoke(main, ["repro", name, "--set", f"{knob_name}=-1"])
        assert result.exit_code == 2
        assert ("true or false" if isinstance(knob.default, bool) else "between") in result.output


@pytest.mark.parametrize(
    ("settings", "order"),
    [
        ({"srpt_sq_size": 2043}, None),
        ({"srpt_sq_size": 4091}, None),
        ({"srpt_sq_size": 4092}, 4),
        ({"srpt_sq_size": 8188}, 5),
        ({"vmalloc": True}, None),
        ({"compact": True}, None),
        ({"min_free_kbytes": 16384}, None),
        ({"min_free_kbytes": 131072}, 4),
        ({"logins": 0}, 4),
    ],
)
def test_srp_knobs(settings, order):
    outcome = run(SRP, **{"logins": 2, **settings})
    assert outcome.failed == bool(order)
    assert re.findall(r"failure: order:(\d)", outcome.log) == ([str(order)] if order else [])


def refusals(**settings):
    """What the first attempt to connect fails at, under twenty seeds."""
    logs = (run(LUSTRE, seed=seed, clients=1, attempts=1, **settings).log for seed in range(20))
    return [found for log in logs for found in re.findall(r"order:(\d).*Can't create (\w+)", log, re.DOTALL)]


def test_lustre_fails_wherever_the_headroom_ends():
    assert {("0", "CQ"), ("0", "QP")} <= set(refusals())
    assert (len(refusals(headroom=0)), refusals(headroom=140)) == (20, [])
    assert ("0", "CQ") not in refusals(headroom=96)


def test_lustre_knobs():
    assert refusals(reclaim_gains=True) == []
    assert refusals(noretry=False) == refusals(noretry=False, headroom=0) == []
    assert set(refusals(noretry=False, headroom=0, tavor=False)) == {("4", "QP")}
    assert len(refusals(concurrent_sends=1)) < len(refusals()) / 3
    assert "still not connected after 2 attempts" in run(LUSTRE, headroom=0, attempts=2).story[-1]


def test_most_seeds_give_both_of_lustres_errors():
    logs = [run(LUSTRE, seed=seed).log for seed in range(10)]
    assert sum("create CQ" in log and "create QP" in log for log in logs) >= 7


SMALL_LOAD = {"tasks": 4, "num_mtt": 512, "min_free_kbytes": 256}
SYMPTOMS = {"crash": "Oops", "refill": "mode:0x22", "sequence": "bogus"}


@pytest.mark.parametrize(
    ("settings", "gone"),
    [
        ({}, ""),
        ({"fmr_fix": True}, "crash"),
        ({"num_mtt": 1 << 20}, "crash"),
        ({"fmr_pool_size": 8}, "crash"),
        ({"tavor": True}, "crash"),
        ({"refill_worker": True}, "refill"),
        ({"min_free_kbytes": 8192}, "refill"),
        ({"fence": True}, "sequence"),
        ({"rdma_size": 0}, "crash sequence"),
        ({"tasks": 1}, "crash refill"),
        ({"depth": 1, "num_mtt": 1024}, "crash refill sequence"),
    ],
)
def test_each_rds_knob_removes_its_own_symptoms(settings, gone):
    log = run(RDS, **{**SMALL_LOAD, **settings}).log
    assert [name for name, text in SYMPTOMS.items() if text not in log] == gone.split()


def test_only_the_pair_with_the_small_table_crashes():
    logs = run(RDS, **SMALL_LOAD).logs
    assert {"small-mtt" in title for title, text in logs.items() if "Oops" in text} == {True}
    assert [title for title, text in logs.items() if "mode:0x22" in text] == ["Kernel log of connectx"]


@pytest.mark.parametrize(
    ("settings", "kills"),
    [
        ({"num_mtt": 4194304, "log_mtts_per_seg": 4}, 3),
        ({"bar_gib": 64.0}, 3),
        ({"bar_gib": 3.5}, 0),
        ({"xen": False}, 0),
        ({"identity_map": True}, 0),
    ],
)
def test_xen_knobs(settings, kills):
    outcome = run(XEN, **settings)
    assert (outcome.log.count("Killed process"), outcome.failed) == (kills, bool(kills))
    assert ("Latency typical" in outcome.log) == (not kills)


def test_an_mtt_table_that_is_really_full_kills_nothing():
    outcome = run(XEN, num_mtt=16)
    assert ("oom-killer" in outcome.log, "MTT entries" in outcome.story[-1]) == (False, True)


@pytest.mark.parametrize(("profile", "faults"), [("mthca", 0), ("mthca-tavor", 1)])
def test_under_xen_posting_a_receive_faults_only_on_a_card_that_rings_for_it(fabric, profile, faults):
    host = fabric.add_host(profile=profile, memory=MemoryState.fresh(1 << 30, kernel="3.13"))
    dom0, context = XenDom0(host, 1 << 40), host.open()
    qp = context.alloc_pd().create_qp(hca.QPType.UD, send_cq=context.create_cq(256))
    qp.modify(state=hca.QPState.INIT, port_num=1, pkey_index=0, qkey=0)
    with contextlib.suppress(hca.ClosedError):
        qp.post_recv()
    assert (dom0.faults, context.closed) == (faults, bool(faults))


def test_an_fmr_whose_error_was_lost_holds_nothing_and_can_be_closed(fabric):
    host = fabric.add_host(profile="mthca", num_mtt=32, fmr_alloc_loses_errors=True)
    pd = host.open().alloc_pd()
    before = host.device.pools.use()
    with pd.alloc_fmr(hca.Access.LOCAL_WRITE, max_pages=256) as fmr:
        assert host.device.pools.use() == before
        with pytest.raises(hca.Oops, match="mthca_arbel_map_phys_fmr"):
            fmr.map([0], 0)
    assert host.device.pools.use() == before
