"""Running one command many times, each under its own `hca-emu run` and with different faults."""

import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Collection, Sequence
from typing import NamedTuple, Self

from ..check import Finding
from ..errors.internal import INTERNAL_ERROR, InternalError
from ..faults.census import FaultPoint
from ..runner.exit_monitor import sanitizer_finding
from .sweep import Unsearchable

HCA_EMU = (sys.executable, "-P", "-m", "hca_emu")
_FIRST_TIMEOUT = 300
_SPARE_SECONDS, _SLOWDOWN = 5, 10  # later runs may take this much longer than the first
_OUTPUT_BYTES = 1 << 20
_OUTPUT_LINES = 12


class Tally(NamedTuple):
    """What one fault did in a run."""

    matched: int
    fired: int
    stack: str  # of the call that it failed


class Rerun(NamedTuple):
    """How one run of the command went."""

    exit_code: int
    output: str  # the end of it
    findings: list[Finding]
    tallies: dict[str, Tally]  # by fault
    points: dict[FaultPoint, str]  # with their stacks

    @property
    def last_lines(self) -> list[str]:
        return self.output.splitlines()[-_OUTPUT_LINES:]


class Reruns:
    """`options` are run's. Leaving the `with` block ends the runs that are under way."""

    def __init__(self, options: Sequence[str], command: Sequence[str], timeout: float | None) -> None:
        self.options, self.command, self.timeout = options, command, timeout
        self._running: set[subprocess.Popen[bytes]] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        for process in list(self._running):
            process.terminate()

    def command_line(self, *options: str) -> str:
        return shlex.join(["hca-emu", "run", *options, "--", *self.command])

    def first(self, calls: Collection[str], per_site: int, faults: Sequence[str] = ()) -> Rerun:
        """List the calls, and learn how long the command takes."""
        start = time.monotonic()
        rerun = self.run(faults, calls, per_site)
        if self.timeout is None and not rerun.exit_code:
            self.timeout = round(_SPARE_SECONDS + _SLOWDOWN * (time.monotonic() - start))
        return rerun

    def run(self, faults: Sequence[str], calls: Collection[str] = (), per_site: int = 1) -> Rerun:
        with tempfile.NamedTemporaryFile("w+", prefix="hca-emu-", suffix=".json") as file:
            json.dump({"calls": list(calls), "per_site": per_site}, file)
            file.flush()
            injected = [word for fault in faults for word in ("--fault", fault)]
            exit_code, output = self.run_with([*self.options, *injected, "--trial-file", file.name])
            file.seek(0)
            seen = json.load(file)
        if exit_code != seen.get("exit_code"):  # The run was refused, or failed for a reason that is not COMMAND's.
            if exit_code == INTERNAL_ERROR:
                raise InternalError(output.strip())
            why = output[output.rfind("Error: ") :] if "findings" in seen and "Error: " in output else output
            raise Unsearchable(why.strip().removeprefix("hca-emu: ") or f"the run ended with status {exit_code}")
        findings = [Finding(*finding) for finding in seen["findings"]]
        if all(finding.kind != "sanitizer" for finding in findings):
            findings += filter(None, [sanitizer_finding("a process", output)])  # one may ignore log_path
        tallies = {text: Tally(*tally) for text, tally in seen["faults"].items()}
        return Rerun(exit_code, output, findings, tallies, {FaultPoint(*one): at for one, at in seen["points"]})

    def run_with(self, options: Sequence[str]) -> tuple[int, str]:
        """In a session of its own, so that a script's `kill 0` spares us."""
        argv = [*HCA_EMU, "run", *options, "--timeout", str(self.timeout or _FIRST_TIMEOUT), "--", *self.command]
        with tempfile.TemporaryFile() as log:
            process = subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True)
            self._running.add(process)
            process.wait()
            self._running.discard(process)
            log.seek(max(log.seek(0, os.SEEK_END) - _OUTPUT_BYTES, 0))
            return process.returncode, log.read().decode(errors="replace")


def fails_by_itself(rerun: Rerun) -> Unsearchable:
    headline = f"the command must succeed when it is left alone, and it ends with status {rerun.exit_code}"
    return Unsearchable("\n  ".join([headline, *rerun.last_lines, *(finding.text for finding in rerun.findings)]))
