import io
import json
import quopri
import re
import textwrap
from dataclasses import replace
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from hca_emu.cli import main
from hca_emu.host.dumps import MAX_LOG_BYTES, LogError, diagnose, memory_state, read_log
from hca_emu.host.pages import GFP, Caller, KernelRelease, MemoryState, OOMTask, PageAllocationError, PageAllocator
from hca_emu.incidents.memory_states import FRAGMENTED, HOVERING

LOGS = Path(__file__).parent / "logs"
NUMA = (LOGS / "numa-6.1.txt").read_text()
BARE = re.sub(r"(?m)^\[.*?\] ", "", NUMA)


def failure_log(state, order, gfp):
    lines = []
    with pytest.raises(PageAllocationError):
        PageAllocator(state, log=lines.append).alloc_pages(order, gfp)
    return "\n".join(lines)


def only(text):
    (diagnosis,) = diagnose(text)
    return diagnosis


def causes(diagnosis):
    return {str(zone.zone): zone.deciding.cause for zone in diagnosis.zones}


def test_an_order_4_failure_is_explained_by_the_watermark_of_each_order():
    diagnosis = only(failure_log(FRAGMENTED, 4, GFP.KERNEL))
    assert (diagnosis.order, diagnosis.verdict) == (4, "refused")
    assert [zone.by_counter.checks[-1] for zone in diagnosis.zones] == [
        (1, 3542, 6606),
        (3, 204, 458),
        (0, 3958, 16111),
    ]
    assert [zone.by_lists.checks[-1].pages for zone in diagnosis.zones] == [3717, 383, 3958]
    assert "refused all the same: 20" in str(diagnosis)


def test_a_dump_taken_a_moment_too_late_is_unexplained():
    headline = "ib_cm/2: page allocation failure. order:0, mode:0x10d0\n"
    lines = []
    PageAllocator(HOVERING, log=lines.append).out_of_memory()
    diagnosis = only(headline + "Mem-info" + "\n".join(lines).partition("Mem-info")[2].partition("[ pid ]")[0])
    assert diagnosis.verdict == "unexplained"
    assert causes(diagnosis) == {"Node 0 Normal": "watermark", "Node 0 DMA32": None, "Node 0 DMA": "lowmem_reserve"}
    assert "passes by only 4 pages" in diagnosis.notes[0]


def test_todays_rule_looks_at_migrate_types_on_every_node():
    diagnosis = only(NUMA)
    assert (diagnosis.verdict, diagnosis.dump.kernel, diagnosis.dump.task) == ("refused", (6, 1, 0), "kworker/u66:1")
    assert diagnosis.dump.trace == ("demo_alloc_ring", "demo_connect")
    assert causes(diagnosis) == {
        "Node 0 Normal": "migrate_type",
        "Node 0 DMA32": "no_block",
        "Node 0 DMA": "lowmem_reserve",
        "Node 1 Normal": "migrate_type",
    }


@pytest.mark.parametrize(
    ("request_line", "verdict", "zones"),
    [
        ("order:5, mode:0xa20(GFP_ATOMIC), nodemask=(null)", "unexplained", 4),
        ("order:5, mode:0xa20(GFP_ATOMIC), nodemask=1", "refused", 1),
        ("order:5, mode:0xcc1(GFP_KERNEL|GFP_DMA), nodemask=(null)", "unexplained", 1),
        ("order:2, mode:0xcc0, nodemask=(null)", "unexplained", 4),
        ("order:2, mode:0x200cc0, nodemask=(null)", "refused", 4),
        ("order:2, mode:0x100cc0(GFP_USER), nodemask=(null),cpuset=job,mems_allowed=1 ", "refused", 1),
    ],
)
def test_flags_and_node_masks_choose_the_zones(request_line, verdict, zones):
    diagnosis = only(re.sub(r"order:5.*nodemask=\(null\)", request_line, NUMA))
    assert (diagnosis.verdict, len(diagnosis.zones)) == (verdict, zones)


def test_free_highmem_is_no_use_to_the_kernel():
    diagnosis = only((LOGS / "highmem-2.6.txt").read_text())
    assert (diagnosis.verdict, diagnosis.dump.victim) == ("refused", "mysqld[3301]")
    assert causes(diagnosis) == {"Node 0 Normal": "watermark", "Node 0 DMA": "lowmem_reserve"}
    assert diagnosis.zones[1].deciding.reserve == 880


def test_the_page_size_comes_from_the_free_lists():
    large_pages = re.sub(r"(\d+)([kK]B)", lambda match: f"{int(match[1]) * 16}{match[2]}", NUMA)
    assert "order 5 (2048 KiB)" in str(only(large_pages))
    assert memory_state(large_pages).zones == memory_state(NUMA).zones


def prefixed(prefix, text=BARE):
    return "".join(f"{prefix}{line}\n" for line in text.splitlines())


SYSLOG = prefixed("Mar  9 04:05:06 store-3 kernel: ", NUMA)
PASTES = {
    "no timestamps": BARE,
    "vendor taint flags": NUMA.replace("OE ", "OE  --------- -  - "),
    "dmesg -T": prefixed("[Tue Mar  9 04:05:06 2027] "),
    "dmesg -H": prefixed("\x1b[32m[  +0.000012] \x1b[0m"),
    "dmesg -x": prefixed("kern  :warn  : ", NUMA),
    "dmesg -r": prefixed("<4>", NUMA),
    "dmesg iso": prefixed("2027-03-09T04:05:06,123456+00:00 "),
    "caller ids": prefixed("[   12.500000][ T4120] "),
    "kmsg": prefixed("4,1822,8801100200,-;"),
    "syslog": SYSLOG,
    "rsyslog": prefixed("2027-03-09T04:05:06.304307+08:00 10.0.0.7 kernel: ", NUMA),
    "busybox": prefixed("Tue Mar  9 04:05:06 2027 kern.warn kernel: ", NUMA),
    "journal": prefixed("Mar 09 04:05:06 store-3.example.org kernel: "),
    "journal monotonic": prefixed("[ 8801.100200] store-3 kernel: "),
    "journal unix": prefixed("1804565106.123456 store-3 kernel: "),
    "escaped breaks": NUMA.replace("\n", "#012"),
    "continuation lines": prefixed("Mar  9 04:05:06 h kernel: ", re.sub(r"(kB|\)|Node \d|\]:| \d+) ", r"\1\n", BARE)),
    "CRLF and BOM": "\ufeff" + NUMA.replace("\n", "\r\n"),
    "no-break spaces": NUMA.replace(" ", "\xa0"),
    "joined": " ".join(SYSLOG.split()),
    "quoted twice and rewrapped": prefixed("> > ", textwrap.fill(" ".join(SYSLOG.split()), 61, break_on_hyphens=False)),
    "quoted and joined": " ".join(prefixed(">> ", NUMA).split()),
    "html": prefixed("&gt; ", textwrap.fill(NUMA, 72)),
    "quoted-printable": quopri.encodestring(SYSLOG.encode()).decode(),
    "terminal": re.sub(r"(.{80})(?=.)", "\\1\n", NUMA),
    "subject line": f"Subject: page allocation failure: order:5, mode:0x40dc0\n\nAny idea?\n\n{NUMA}",
}


@pytest.mark.parametrize("form", PASTES)
def test_a_pasted_log_reads_like_a_clean_one(form):
    assert only(PASTES[form]).to_json() | {"time": None} == only(BARE).to_json()
    assert memory_state(PASTES[form]) == memory_state(BARE)


def test_a_dump_cut_anywhere_before_its_last_free_list_is_incomplete():
    for end in range(NUMA.index(", mode"), NUMA.index("0*4096kB = 141024kB"), 13):
        assert only(NUMA[:end]).verdict == "incomplete", NUMA[:end][-60:]


@pytest.mark.parametrize(
    ("dropped", "complaint"),
    [
        ("page allocation failure", "order and mode is missing"),
        ("Node 0 DMA32: ", "Node 0 DMA32 lacks its free lists"),
        ("Node 1 Normal free", "Node 1 Normal lacks its watermarks"),
        ("Node 0 Normal", "speaks of a higher zone"),
    ],
)
def test_missing_lines_are_named(dropped, complaint):
    diagnosis = only("\n".join(line for line in NUMA.splitlines() if dropped not in line))
    assert diagnosis.verdict == "incomplete"
    assert complaint in diagnosis.summary


def test_each_of_several_dumps_is_judged_alone():
    text = NUMA.partition("Mem-Info")[0] + failure_log(FRAGMENTED, 4, GFP.KERNEL) + "\nlink up\n" + NUMA
    assert [(d.order, d.verdict) for d in diagnose(text)] == [(5, "incomplete"), (4, "refused"), (5, "refused")]
    assert memory_state(text) == FRAGMENTED
    assert memory_state(text, -1) == memory_state(NUMA)
    with pytest.raises(LogError, match="cut short"):
        memory_state(text, 0)


@pytest.mark.parametrize("kernel", ["2.6.22", "2.6.32", "3.13", "4.4", "4.9", "4.19", "5.15", "6.12"])
def test_a_host_made_from_the_allocators_own_report_fails_the_same_request(kernel):
    state = replace(FRAGMENTED, kernel=KernelRelease.parse(kernel))
    log = failure_log(state, 10, GFP.KERNEL | GFP.COMP)
    assert (only(log).verdict, only(log).dump.gfp) == ("refused", GFP.KERNEL | GFP.COMP)
    assert failure_log(memory_state(log), 10, GFP.KERNEL | GFP.COMP) == log


@pytest.mark.parametrize("kernel", ["3.13", "6.1"])
def test_an_oom_kill_from_a_page_fault_with_memory_free_is_unexplained(kernel):
    tasks = (OOMTask(7, "sshd", 9000, oom_score_adj=-1000), OOMTask(8, "Web Content", 900, 12), OOMTask(9, "sh", 20))
    lines = []
    state = replace(MemoryState.fresh(60 << 30, kernel=kernel), tasks=tasks)
    PageAllocator(state, log=lines.append).out_of_memory(caller=Caller("ib_rdma_lat", 9))
    diagnosis = only("\n".join(lines))
    assert (diagnosis.order, diagnosis.verdict, diagnosis.dump.victim) == (0, "unexplained", "Web Content[8]")
    assert "VM_FAULT_OOM" in diagnosis.notes[0]
    assert diagnosis.dump.tasks == tasks


def test_a_cgroup_limit_is_not_blamed_on_the_zones():
    diagnosis = only(
        "job invoked oom-killer: gfp_mask=0xcc0(GFP_KERNEL), order=0, oom_score_adj=0\n"
        "memory: usage 2048kB, limit 2048kB, failcnt 12\n"
        "Memory cgroup out of memory: Killed process 77 (job) total-vm:9000kB\n"
    )
    assert (diagnosis.verdict, diagnosis.zones) == ("refused", ())
    assert "cgroup reached its limit: it used 2048 kB of 2048 kB" in diagnosis.summary


def test_the_command_prints_text_or_json_from_a_file_or_standard_input():
    text = CliRunner().invoke(main, ["diagnose", str(LOGS / "numa-6.1.txt")])
    assert text.output.startswith("Dump 1 of 1: page allocation failure in kworker/u66:1 at 8801.100200\n")
    listed = json.loads(CliRunner().invoke(main, ["diagnose", "-", "--json"], input=NUMA * 2).stdout)
    assert [(dump["order"], dump["verdict"]) for dump in listed] == [(5, "refused")] * 2


def test_a_log_without_a_dump_says_so():
    result = CliRunner().invoke(main, ["diagnose", "-", "--json"], input=b"\xff\xfe link up\n")
    assert (result.exit_code, json.loads(result.stdout)) == (0, [])
    assert "no page allocation failure" in result.stderr
    with pytest.raises(LogError, match="no Mem-Info"):
        memory_state("link up")


def test_control_characters_do_not_reach_the_terminal():
    report = str(only(NUMA.replace("kworker/u66:1", "\x1b]0;x\x07\x9b2J\u202eevil")))
    assert report.replace("\n", "").isprintable()


def test_huge_input_is_refused():
    with pytest.raises(LogError, match="32 MiB"):
        read_log(io.BytesIO(bytes(MAX_LOG_BYTES + 1)))
    with pytest.raises(LogError, match="10000 dumps"):
        diagnose("Mem-Info: " * 10_001)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.tuples(st.integers(0, len(NUMA)), st.integers(0, 40), st.text("0189*kB:=[]() -\n", max_size=9))))
def test_a_damaged_log_gives_a_report_and_no_crash(edits):
    text = NUMA
    for start, length, inserted in edits:
        text = text[:start] + inserted + text[start + length :]
    for diagnosis in diagnose(text):
        assert json.loads(json.dumps(diagnosis.to_json()))["verdict"] in str(diagnosis)


@pytest.mark.parametrize(
    "data",
    [bytes(100_000) + NUMA.encode(), b"\xfe\x01\x9c" * 5 + NUMA.encode() + bytes(4096), NUMA.encode("utf-16")],
    ids=["rotated", "console", "utf-16"],
)
def test_stray_bytes_do_not_make_a_log_binary(data):
    assert str(only(read_log(io.BytesIO(data)))) == str(only(NUMA))


def test_an_empty_log_is_called_empty():
    assert CliRunner().invoke(main, ["diagnose", "-"], input="").output == "The log is empty.\n"


@pytest.mark.parametrize("names", ["GFP_NEW|__GFP_COMP", "GFP_KERNEL|__GFP_COMP|__GFP_NEW"])
def test_an_unknown_flag_is_named_and_the_others_are_kept(names):
    diagnosis = only(re.sub(r"mode:0x\w+\(.*?\)", f"mode:0x40cc0({names})", NUMA))
    assert diagnosis.dump.gfp == GFP.KERNEL | GFP.COMP
    assert any("not known" in note and "GFP_NEW" in note for note in diagnosis.notes)
