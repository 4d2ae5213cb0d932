import os
import re
import subprocess
import sys
from pathlib import Path

from corpus import find

TESTS = Path(__file__).parent.parent


def test_the_example_passes_plainly_and_its_race_is_found(tmp_path):
    def run(*options):
        example = TESTS.parent / "examples" / "test_pyverbs_race.py"
        command = [sys.executable, "-m", "pytest", "-c", os.devnull, "-o", "hca_shim=true", example, *options]
        return subprocess.run([*command, "-p", "no:cacheprovider"], cwd=tmp_path, capture_output=True, text=True).stdout

    assert "2 passed" in run()
    explored = run("--hca-explore=100")
    assert "1 failed, 1 passed" in explored
    assert "hasty_server is held up" in explored


def test_the_story_of_a_race_in_c_has_its_source_lines():
    assert re.search(r"c_slot_reuse\.c:\d+: .*ibv_post_send", find("c_slot_reuse", seed=0).story)
