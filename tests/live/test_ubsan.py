import subprocess

import pytest

OVERFLOW = "int main(int argc, char **argv) { int sum = argc + 2147483647; return sum == 0; }"


@pytest.mark.parametrize("sanitizers", ["undefined", "address,undefined"])
def test_a_checked_run_fails_on_undefined_behaviour(run, tmp_path, sanitizers):
    (tmp_path / "sum.c").write_text(OVERFLOW)
    subprocess.run(["cc", f"-fsanitize={sanitizers}", "-o", tmp_path / "sum", tmp_path / "sum.c"], check=True)
    stderr = run("sh", "-c", f"{tmp_path}/sum 2>/dev/null", options=["--check"], status=1).stderr
    assert stderr.lower().count("runtime error: signed integer overflow") == 1
