"""Figures from real programs: ours under `hca-emu run`, and the references on shared memory."""

import os
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
RUN = [str(Path(sys.executable).with_name("hca-emu")), "run", "--"]
BYTES_PER_ROUND = 4 << 30


def last_figures(prefix, port_options, *command, **environment):
    """The words of the last line of figures that a client prints."""
    pair = [sys.executable, HERE / "pinned_pair.py", *port_options, *map(str, command)]
    done = subprocess.run([*prefix, *pair], env=os.environ | environment, capture_output=True, text=True, timeout=300)
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stdout}{done.stderr}")
    lines = [line.removeprefix("Final:").split() for line in done.stdout.splitlines()]
    return [words for words in lines if words and words[0][0].isdigit()][-1]


def perftest(tool, size, count):
    return last_figures(RUN, ["-p", "-p"], tool, "-F", "-s", size, "-n", count, *["-N"] * tool.endswith("bw"))


def perftest_latency(tool):
    """The mean, which is what fi_pingpong gives."""
    return float(perftest(tool, 8, 200_000)[5])


def perftest_bandwidth(tool, size):
    return float(perftest(tool, size, BYTES_PER_ROUND // size)[3])


def perftest_rate():
    return float(perftest("ib_send_bw", 8, 3_000_000)[4])


def libfabric_latency():
    return float(last_figures([], ["-B", "-P"], "fi_pingpong", "-p", "shm", "-e", "rdm", "-S", 8, "-I", 200_000)[-2])


def ucx(size, count):
    command = ["ucx_perftest", "-t", "tag_bw", "-s", size, "-n", count, "-f"]
    return last_figures([], ["-p", "-p"], *command, UCX_TLS="sm,self")


def ucx_bandwidth(size):
    return float(ucx(size, BYTES_PER_ROUND // size)[-3])


def ucx_rate():
    return float(ucx(8, 3_000_000)[-1]) / 1e6


def process_vm_latency():
    with tempfile.TemporaryDirectory() as directory:
        program = Path(directory, "process_vm")
        subprocess.run(["cc", "-O2", "-o", program, HERE / "process_vm.c"], check=True)
        return float(subprocess.check_output([program]))


def cpu_seconds_to_run(*command, cwd=None):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(command, cwd=cwd, check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def milliseconds_to_run(*command):
    return statistics.median(cpu_seconds_to_run(*command) for _ in range(5)) * 1e3


def empty_run():
    return milliseconds_to_run(*RUN, "true")


def empty_python():
    return milliseconds_to_run(sys.executable, "-c", "pass")
