import subprocess
from pathlib import Path

import pytest

SOURCE = Path(__file__).with_name("programs") / "port_speed.c"


@pytest.mark.parametrize(
    ("speed", "codes", "rate"), [("EDR", "32 32 1", "100 Gb/sec (4X EDR)"), ("XDR", "128 256 1", "800 Gb/sec (4X XDR)")]
)
def test_programs_see_the_lane_speed(run, tmp_path, speed, codes, rate):
    subprocess.run(["cc", "-o", tmp_path / "port_speed", SOURCE, "-libverbs"], check=True)
    script = f"{tmp_path}/port_speed; cat /sys/class/infiniband/hca0/ports/1/rate"
    assert run("sh", "-c", script, options=["--set", f"lane_speed={speed}"]).stdout.splitlines() == [codes, rate]
