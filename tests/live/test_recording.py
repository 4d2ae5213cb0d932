"""Findings, traces and captures of real programs."""

import re
import sys
from collections import Counter
from pathlib import Path

import pytest
from live.pair import PAIR

import hca_emu as hca

HERE = Path(__file__).parent
SOURCE = (HERE / "programs" / "mistakes.c").read_text()


@pytest.mark.parametrize("case", re.findall(r"CASE\((\w+)\)", SOURCE))
def test_a_c_programs_mistake_is_found_at_its_line(run, build, case):
    name = case.partition("__")[0].replace("_", "-")
    stderr = run(build("mistakes", "-g"), case, options=["--sm", "none"] if name == "lid-unassigned" else []).stderr
    assert re.findall(r"hca-emu: finding ([\w-]+)", stderr) == [name]
    assert name in SOURCE.splitlines()[int(re.search(r"At: \S*mistakes\.c:(\d+)", stderr)[1]) - 1]


@pytest.mark.parametrize("case", ["by_send", "by_write"])
def test_a_buffer_may_be_reused_after_a_reply_on_another_qp(run, build, case):
    assert run(build("replies"), case, options=["--strict"]).stderr == ""


def test_a_programs_early_read_of_its_lid_is_not_held_against_another(run):
    script = """
from pyverbs.addr import AH, AHAttr
from pyverbs.device import Context
from pyverbs.pd import PD
AH(PD(Context(name="hca0")), attr=AHAttr(dlid=0))
"""
    command = "sh", "-ec", 'ibstat; ibv_devinfo; "$0" -c "$1"', sys.executable, script
    assert run(*command, options=["--strict", "--sm", "none"]).stderr == ""


def test_strict_fails_a_run_unless_its_findings_are_silenced(run, build):
    command = build("mistakes", "-g"), "buffer_changed"
    assert "--strict fails the run" in run(*command, options=["--strict"], status=1).stderr
    assert run(*command, options=["--strict"], silence="buffer-changed").stderr == ""


def test_a_pyverbs_programs_finding_has_its_python_line(run, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(HERE.parent))
    script = """
from pyverbs_endpoint import Endpoint
a, b = Endpoint(), Endpoint()
a.connect(b.address())
a.post_send(b"early")
"""
    assert re.search(
        r"send-before-rtr.*\n  At: \S*endpoint.py:\d+: .*post_send", run(sys.executable, "-c", script).stderr
    )


def test_a_run_that_opens_no_device_says_so_and_fails_under_strict(run):
    assert "nothing in this run opened a device" in run("true", silence="").stderr
    run("true", options=["--strict"], silence="", status=1)
    assert run("ibv_devinfo", options=["--strict"], silence="").stderr == ""


@pytest.mark.parametrize("look", ["ibv_devices", "cat /sys/class/infiniband/hca0/ports/1/state"])
def test_looking_at_a_device_is_enough_unless_the_run_then_falls_back_on_tcp(run, look):
    assert run("sh", "-c", look, options=["--strict"], silence="").stderr == ""
    fall_back = f"{look}; {sys.executable} -c 'import socket; socket.socket()'"
    assert "no-device-opened" in run("sh", "-c", fall_back, options=["--strict"], silence="", status=1).stderr


def test_listing_the_devices_is_not_enough(run):
    assert "no-device-opened" in run("ls", "/sys/class/infiniband", options=["--strict"], silence="", status=1).stderr


def test_a_program_that_outruns_the_supervisor_loses_no_event(run, tmp_path):
    trace, pcap = tmp_path / "t.jsonl", tmp_path / "t.pcap"
    command = *PAIR, "ibv_rc_pingpong", "-n", "700", "-s", "2048", "-m", "1024"
    run(*command, options=["--trace", trace, "--pcap", pcap])
    events = list(hca.read_trace(trace))
    counts = Counter((event.type, getattr(event, "kind", None) or getattr(event, "opcode", None)) for event in events)
    assert (counts["sent", "SEND"], counts["polled", "RECV"], counts["lost", None]) == (1400, 1400, 0)
    assert all(event.place.startswith("ibv_rc_pingpong+0x") for event in events if event.type == "posted")
    assert not re.search(r"0x[57][0-9a-f]{11}|\d{14}", trace.read_text())
    assert pcap.stat().st_size == 24 + 2800 * (32 + 26 + 1024) + 1400 * (32 + 30)


def test_a_file_that_cannot_be_written_stops_the_run_before_it_begins(run, tmp_path):
    result = run("echo", "ran", options=["--pcap", tmp_path / "no" / "t.pcap"], status=1)
    assert (result.stdout, "cannot write the capture" in result.stderr) == ("", True)


def test_events_that_a_stopped_supervisor_had_no_room_for_are_counted(run, build, tmp_path):
    run(build("flood"), "while_the_supervisor_is_stopped", options=["--trace", tmp_path / "t.jsonl"])
    events = list(hca.read_trace(tmp_path / "t.jsonl"))
    lost = sum(event.count for event in events if event.type == "lost")
    kept = sum(event.type in ("posted", "sent", "delivered", "queued", "polled") for event in events)
    assert (lost > 0, lost + kept) == (True, 10 * 1000)
