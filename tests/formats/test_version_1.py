"""The files in v1/ were written by release 0.1.0, and every later release must open them. Never write them again."""

import json
import subprocess
import sys
import tomllib
from pathlib import Path

import corpus
import pytest
from formats import scenarios

import hca_emu as hca
from hca_emu.testing import ScheduleFailed, replay

STORED = Path(__file__).with_name("v1")


def hca_emu(*arguments):
    return subprocess.run([sys.executable, "-m", "hca_emu", *arguments], capture_output=True, text=True)


@pytest.mark.parametrize("name", ["profile.toml", "devinfo-profile.toml"])
def test_a_profile_keeps_every_setting(name):
    stored = tomllib.loads((STORED / name).read_text())
    stored.pop("extends", None)
    assert stored.items() <= tomllib.loads(hca_emu("profile", "show", STORED / name).stdout).items()


def test_a_config_gives_its_hosts_settings_and_faults():
    script = f"HCA_EMU_HOST=node2 ibv_devinfo -v; {sys.executable} -m hca_emu ctl fault list"
    run = hca_emu("run", "--config", STORED / "config.toml", "--", "sh", "-c", script)
    assert run.returncode == 0
    words = " ".join(run.stdout.split())
    assert "vendor_part_id: 4099" in words
    assert "max_qp: 128" in words
    assert "delay 48ms mad=cm.DREQ nth=1" in words


def test_a_trace_keeps_every_field_of_every_event():
    _, *stored, _ = map(json.loads, (STORED / "trace.jsonl").read_text().splitlines())
    events = list(hca.read_trace(STORED / "trace.jsonl"))
    assert [{name: getattr(event, name) for name in line} for event, line in zip(events, stored, strict=True)] == stored


def test_a_trace_is_drawn(tmp_path):
    assert hca_emu("timeline", STORED / "trace.jsonl", "-o", tmp_path / "page.html").returncode == 0
    assert (tmp_path / "page.html").read_text().lower().startswith("<!doctype html>")


@pytest.mark.parametrize("line", (STORED / "tokens.txt").read_text().splitlines(), ids=lambda line: line.split()[0])
def test_a_token_replays_its_failure(line):
    scenario, error, token = line.split()
    with pytest.raises(ScheduleFailed) as failure:
        replay(getattr(scenarios, scenario), token)
    assert type(failure.value.__cause__).__name__ == error


@pytest.mark.parametrize(
    "line", (STORED / "corpus-tokens.txt").read_text().splitlines(), ids=lambda line: line.split()[0]
)
def test_a_token_replays_its_race_in_the_corpus(line):
    case, error, token = line.split()
    test, keywords = corpus.load(case, fixed=False)
    with pytest.raises(ScheduleFailed) as failure:
        replay(test, token, **keywords)
    assert type(failure.value.__cause__).__name__ == error


def test_a_grade_has_the_same_keys():
    stored, grade = (
        json.loads((STORED / "grade.json").read_text()),
        json.loads(hca_emu("learn", "2", "--check", "/dev/null").stdout),
    )
    assert (grade["version"], grade.keys(), grade["steps"][0].keys()) == (1, stored.keys(), stored["steps"][0].keys())
