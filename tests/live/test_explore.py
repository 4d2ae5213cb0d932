import re
import subprocess
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def reconnect(tmp_path_factory):
    program, source = tmp_path_factory.mktemp("race") / "reconnect", Path(__file__).parents[2] / "examples/reconnect.c"
    subprocess.run(["cc", "-g", "-pthread", "-o", program, source, "-lrdmacm", "-libverbs"], check=True)
    return program


@pytest.mark.timeout(300)
def test_a_race_that_100_plain_runs_miss_is_found_shrunk_and_saved(hca_emu, reconnect):
    hca_emu("run", "--", "sh", "-c", f"for i in $(seq 100); do {reconnect} || exit; done", status=0)

    report = hca_emu("explore", "--profile", "mlx5", "--", reconnect, status=1).stdout
    assert re.search(r"It needs 1 of .*\n  \d+ ms before CM DREQ number 1 arrives\n", report)
    assert re.search("hca-emu-race.toml reproduced it in (9|10) of 10 runs", report)
    hca_emu("run", "--config", "hca-emu-race.toml", "--", reconnect, "--fixed", status=0)


def test_the_mended_program_survives(hca_emu, reconnect, tmp_path):
    result = hca_emu("explore", "--runs", 4, "--max-delay", 0.01, "--", reconnect, "--fixed", status=0)
    assert (result.stdout.startswith("no failure in 4 runs"), list(tmp_path.iterdir())) == (True, [])


def test_a_race_between_two_threads_is_found_at_its_line(hca_emu, flawed):
    command = flawed, "initialises_lazily_without_a_lock"
    report = hca_emu("explore", "--max-delay", 0.6, "--replays", 1, "--", *command, status=1).stdout
    line = re.search(r"It needs 1 of .*\n  \d+ ms before .*alloc_pd.*flawed.c:(\d+)", report)[1]
    assert "the race" in (Path(__file__).with_name("programs") / "flawed.c").read_text().splitlines()[int(line) - 1]
