"""What a run needs of the machine. Where it can, a check tries the thing in a real run, since sandboxes vary."""

import contextlib
import os
import resource
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from .._engine import ARENA_GIB, MAX_SPACES
from ..explore.reruns import HCA_EMU
from ..runner import HOST_VARIABLE
from ..uapi.shim import find_shim
from .result import Result, Severity

_PROBE = (sys.executable, "-I", "-S", str(Path(__file__).with_name("probe.py")))
_TRIAL_SECONDS = 60
_PROGRAM_BYTES = 1 << 30  # of address space, beside the arena
_DESCRIPTORS_AT_REST, _DESCRIPTORS_PER_PROCESS = 16, 6  # in the supervisor, with one context and one channel each
_ENOUGH_PROCESSES = 128
_YAMA_SCOPE = Path("/proc/sys/kernel/yama/ptrace_scope")


def check_machine() -> Iterator[Result]:
    needs = [_shim(), _address_space(), *_file_size(), _descriptors()]
    yield from needs
    if all(result.level is not Severity.PROBLEM for result in needs):
        yield from _trials()


def _shim() -> Result:
    try:
        return Result(Severity.OK, f"the preloaded library is {find_shim()}")
    except OSError as error:
        text, _, commands = str(error).partition(". To mend that:\n")
        return Result(Severity.PROBLEM, text, "run\n" + commands)


def _is_below(limit: int, wanted: int) -> bool:
    return limit != resource.RLIM_INFINITY and limit < wanted


def _address_space() -> Result:
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    need = f"each process maps {ARENA_GIB} GiB of address space, of which only the pages in use cost memory"
    if _is_below(limit, (ARENA_GIB << 30) + _PROGRAM_BYTES):
        fix = "run `ulimit -v unlimited`, and limit memory with a cgroup instead"
        return Result(Severity.PROBLEM, f"address space is limited to {limit >> 20:,} MiB, and {need}", fix)
    return Result(Severity.OK, need)


def _file_size() -> Iterator[Result]:
    limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
    if _is_below(limit, ARENA_GIB << 30):
        text = f"files are limited to {limit >> 10:,} KiB, and a fabric is a sparse one of {ARENA_GIB} GiB"
        yield Result(Severity.PROBLEM, text, "run `ulimit -f unlimited`")


def _descriptors() -> Result:
    _, limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    processes = min(max(limit - _DESCRIPTORS_AT_REST, 0) // _DESCRIPTORS_PER_PROCESS, MAX_SPACES)
    text = f"the hard limit of {limit:,} descriptors is enough for about {processes:,} processes"
    if processes >= _ENOUGH_PROCESSES:
        return Result(Severity.OK, text)
    fix = "raise nofile in /etc/security/limits.conf, or start the container with `--ulimit nofile=65536`"
    return Result(Severity.NOTE if processes >= 2 else Severity.PROBLEM, text, fix)


def _run(*words: str) -> subprocess.CompletedProcess[str]:
    argv = [*HCA_EMU, "run", "--timeout", str(_TRIAL_SECONDS), *words]
    return subprocess.run(argv, env={**os.environ, HOST_VARIABLE: ""}, input="", capture_output=True, text=True)


def _error_and_fix(trial: subprocess.CompletedProcess[str]) -> tuple[str, str]:
    text, _, fix = trial.stderr.strip().removeprefix("Error: ").partition("\n  Fix: ")
    return text.removesuffix(".") or f"it ended with status {trial.returncode}", fix.removesuffix(".")


def _trials() -> Iterator[Result]:
    trial = _run("--", *_PROBE)
    if trial.returncode:
        text, fix = _error_and_fix(trial)
        yield Result(Severity.PROBLEM, f"a trial run failed: {text}", fix)
        return
    yield Result(Severity.OK, "a program in a trial run opened a device")
    yield _memory_access(trial.stdout.split())
    private = _run("--private-network", "--", *_PROBE)
    if private.returncode:
        yield Result(Severity.NOTE, *_error_and_fix(private))
    else:
        yield Result(Severity.OK, "--private-network works")


def _yama_scope() -> int:
    with contextlib.suppress(OSError):
        return int(_YAMA_SCOPE.read_text())
    return 0


def _memory_access(ways: list[str]) -> Result:
    allow_descriptor = "let processes open their own /proc/self/mem for writing"
    allow_calls = "allow process_vm_readv and process_vm_writev in the seccomp profile"
    if (scope := _yama_scope()) > 1:
        allow_calls = f"set kernel.yama.ptrace_scope to 1; it is {scope}"
    if not ways:
        text = "processes cannot reach each other's memory, so no data can move between them"
        return Result(Severity.PROBLEM, text, f"{allow_descriptor}, or {allow_calls}")
    if "by_descriptor" not in ways:
        text = "/proc/self/mem cannot be written. Verbs work, more slowly, but rdma_cm and umad do not"
        return Result(Severity.PROBLEM, text, allow_descriptor)
    if "by_pid" not in ways:
        return Result(Severity.NOTE, "process_vm_writev is forbidden, so large messages take a slower way", allow_calls)
    return Result(Severity.OK, "processes of a run can reach each other's memory")
