"""The locked-memory limit and host memory, as an unmodified program meets them."""

import re
import subprocess
import sys

import pytest

from hca_emu.host.pages import MemoryState, PageAllocationError, PageAllocator
from hca_emu.testing.live import LiveFabric

REGISTER = """
import sys
from pyverbs.device import Context
from pyverbs.mr import MR
from pyverbs.pd import PD
from pyverbs.pyverbs_error import PyverbsRDMAError

pd, regions = PD(Context(name="hca0")), []
for kib in sys.argv[1:]:
    try:
        regions.append(MR(pd, int(kib) * 1024, 1))
        print("ok")
    except PyverbsRDMAError as error:
        print(error.error_code)
"""


def register(run, options, *kib):
    result = run("python", "-c", REGISTER, *map(str, kib), options=["-v", *options])
    return result.stdout.split(), result.stderr


def test_registration_fails_above_the_memlock_limit(run):
    results, explanation = register(run, ["--memlock", "64K"], 32, 128, 16)
    assert results == ["ok", "12", "ok"]
    assert "RLIMIT_MEMLOCK of 65536 bytes allows 16" in explanation


def test_a_memlock_limit_of_zero_gives_eperm(run):
    assert register(run, ["--memlock", "0"], 4)[0] == ["1"]


def test_a_host_made_from_a_log_has_only_that_logs_memory(run, tmp_path):
    lines = []
    with pytest.raises(PageAllocationError):
        PageAllocator(MemoryState.fresh(8 << 20), log=lines.append).alloc_pages(11)
    (tmp_path / "dmesg").write_text("\n".join(lines))
    results, explanation = register(run, ["--host-state", str(tmp_path / "dmesg")], 4096, 4096, 1024)
    assert results == ["ok", "12", "ok"]
    assert "no zone of the host's memory would give" in explanation


@pytest.mark.parametrize(
    ("options", "complaint"),
    [(["--memlock", "lots"], "memlock must be"), (["--host-state", "/dev/null"], "no Mem-Info")],
)
def test_a_bad_value_stops_the_run_before_the_command(run, options, complaint):
    result = run("echo", "ran", options=options, status=1)
    assert (result.stdout, complaint in result.stderr) == ("", True)


@pytest.mark.parametrize(("setting", "pool"), [({"max_mr": 1}, "MPT"), ({"num_mtt": 1024}, "MTT")])
def test_one_process_starves_another_until_it_exits(setting, pool):
    with LiveFabric(set={"log_mtts_per_seg": 0, **setting}) as live:
        hoarder = live.start(sys.executable, "-c", f"{REGISTER}sys.stdin.read()", 3072, stdin=subprocess.PIPE)
        live.wait_call("reg_mr")
        assert live.run(sys.executable, "-c", REGISTER, 3072) == "12\n"
        assert re.search(rf"{pool} entries.*\[{hoarder.process.pid}\] holds", live.explanations)
        hoarder.process.stdin.close()
        hoarder.finish()
        assert live.run(sys.executable, "-c", REGISTER, 3072) == "ok\n"
