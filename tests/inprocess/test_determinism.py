import os
import subprocess
import sys
from pathlib import Path

import pytest
from corpus import find

TESTS = Path(__file__).parent.parent
REPLAY = """
import contextlib, sys, corpus, hca_emu.testing
ballast = [bytearray(size) for size in range(int(sys.argv[3]))]
hca_emu.load_shim()
test, keywords = corpus.load(sys.argv[1], fixed=False)
with contextlib.suppress(hca_emu.testing.ScheduleFailed):
    hca_emu.testing.replay(test, sys.argv[2], fabric=keywords["fabric"] | {"trace": "/dev/stdout"})
"""


@pytest.mark.parametrize("name", ["pyverbs_late_receive", "c_slot_reuse"])
def test_a_token_gives_the_same_trace_wherever_the_buffers_lie(name):
    token = find(name, seed=0).token

    def trace(salt):
        command = [sys.executable, "-c", REPLAY, name, token, salt]
        return subprocess.check_output(command, cwd=TESTS, env=os.environ | {"PYTHONHASHSEED": salt}, text=True)

    first = trace("1")
    assert '"offset":' in first
    assert first == trace("3000")


def test_the_example_passes_plainly_and_its_race_is_found(tmp_path):
    def run(*options):
        example = TESTS.parent / "examples" / "test_pyverbs_race.py"
        command = [sys.executable, "-m", "pytest", "-c", os.devnull, "-o", "hca_shim=true", example, *options]
        return subprocess.run([*command, "-p", "no:cacheprovider"], cwd=tmp_path, capture_output=True, text=True).stdout

    assert "2 passed" in run()
    explored = run("--hca-explore=100")
    assert "1 failed, 1 passed" in explored
    assert "hasty_server is held up" in explored
