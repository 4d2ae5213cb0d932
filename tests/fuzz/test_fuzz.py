"""Whatever the input, a parser gives a result that can be used or a refusal, and does not take long over it."""

import contextlib
import hashlib
import itertools
import time
from pathlib import Path
from random import Random

import pytest
from fuzz.targets import TARGETS

KEPT = Path(__file__).with_name("kept")
LONG_SECONDS = 20
QUICK_INPUTS = 25
MOST_CPU_SECONDS = 5


@pytest.fixture
def attempt(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def attempt(target, data):
        path, began = tmp_path / "input", time.process_time()
        path.write_bytes(data)
        with contextlib.suppress(*target.refusals):
            target.use(path)
        assert time.process_time() - began < MOST_CPU_SECONDS

    return attempt


@pytest.mark.parametrize("name", TARGETS)
def test_changed_inputs(attempt, name, is_long):
    target, random = TARGETS[name], Random(None if is_long else 1)
    seeds, deadline = target.seeds(), time.monotonic() + LONG_SECONDS
    turns = itertools.takewhile(lambda _: time.monotonic() < deadline, itertools.count())
    for _ in turns if is_long else range(QUICK_INPUTS):
        data = target.change(random, random.choice(seeds))
        try:
            attempt(target, data)
        except Exception:
            (KEPT / f"{name}-{hashlib.sha256(data).hexdigest()[:8]}").write_bytes(data)
            raise


@pytest.mark.parametrize("name", [name for name in TARGETS if name != "mads"])
def test_the_seeds_are_good(attempt, name):
    for seed in TARGETS[name].seeds():
        attempt(TARGETS[name]._replace(refusals=()), seed)


@pytest.mark.parametrize("path", sorted(KEPT.iterdir()), ids=lambda path: path.name)
def test_inputs_that_once_failed(attempt, path):
    attempt(TARGETS[path.name.partition("-")[0]], path.read_bytes())


@pytest.mark.parametrize("name", ["config", "kernel_log", "profile", "topology", "trace"])
def test_a_huge_file_is_refused_unread(tmp_path, name):
    with open(tmp_path / "huge", "wb") as file:
        file.truncate(1 << 40)
    with pytest.raises(ValueError, match=r"MiB|not UTF-8"):
        TARGETS[name].use(tmp_path / "huge")
