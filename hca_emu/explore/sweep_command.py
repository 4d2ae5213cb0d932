"""One trial of `hca-emu sweep`: the command under its own `hca-emu run`."""

from collections.abc import Collection

from ..runner.supervisor import TIMED_OUT
from ..trace.backtraces import describe
from .reruns import Reruns, fails_by_itself
from .sweep import TrialResult


def run_trial(reruns: Reruns, calls: Collection[str], per_site: int, fault: str | None) -> TrialResult:
    """A command that crashes or hangs by itself gets that reported, and none of its calls failed."""
    rerun = reruns.run([fault]) if fault else reruns.first(calls, per_site)
    if not fault and rerun.exit_code and all(finding.kind == "leak" for finding in rerun.findings):
        raise fails_by_itself(rerun)
    options, failed_at = [*reruns.options, "--check"], None
    if reruns.timeout and rerun.exit_code == TIMED_OUT:
        options += ["--timeout", f"{reruns.timeout:g}"]
    if fault:
        options += ["--fault", fault]
        failed_at = describe(rerun.tallies[fault].stack) if rerun.tallies[fault].fired else None
    points = [] if rerun.exit_code else list(rerun.points)
    return TrialResult(rerun.findings, failed_at, reruns.command_line(*options), points, f"exit {rerun.exit_code}")
