"""Work for the wide table, through live programs and the command line. Each runs in an empty directory."""

import subprocess
import sys
from pathlib import Path

import programs
import wide_python

import hca_emu as hca

HCA_EMU = programs.RUN[0]
SERVER = "127.0.10.1"


def hca_emu(*words):
    done = subprocess.run([HCA_EMU, *map(str, words)], capture_output=True, text=True, timeout=600)
    if done.returncode:
        sys.exit(f"hca-emu {words} failed:\n{done.stdout[-2000:]}{done.stderr}")
    return done.stdout


def perftest(command, count, options=""):
    prefix = [HCA_EMU, "run", *options.split(), "--"]
    programs.last_figures(prefix, ["-p", "-p"], *command.split(), "-F", "-N", "-s", 8, "-n", count)


def pingpong(program, count):
    hca_emu("run", "--", sys.executable, programs.HERE.parent / "live/pair.py", program, "-e", "-s", 64, "-n", count)


def pyverbs(work, size):
    hca_emu("run", "--", sys.executable, programs.HERE / "wide_pyverbs.py", work.__name__, size)


def _with_servers(servers, clients, count=1):
    ready = f"{HCA_EMU} ctl wait call rdma_listen --count {count}"
    hca_emu("run", "--", "sh", "-c", f"{servers} & {ready} && export HCA_EMU_HOST=node1 && {clients}")


def connections(count):
    _with_servers(f"ucmatose -C 1 -c {count}", f"ucmatose -C 1 -c {count} -s {SERVER}")


def processes(count):
    """In pairs, which connect and exchange a message."""
    each = f"seq 7001 {7000 + count // 2} | xargs -P 0 -I PORT"
    _with_servers(f"{each} rdma_server -p PORT", f"{each} rdma_client -p PORT -s {SERVER}", count // 2)


def on_fat_tree(command, hosts):
    return hca_emu("run", "--topology", "fat-tree", "--hosts", hosts, "--", command)


def write_topology(hosts):
    Path(f"{hosts}.topology").write_text(on_fat_tree("/usr/sbin/ibnetdiscover", hosts))


def write_trace(messages):
    with hca.Fabric(trace=f"{messages}.jsonl") as fabric:
        wide_python.messages(fabric, messages)


def write_log(dumps):
    Path(f"{dumps}.log").write_text((programs.HERE.parent / "host/logs/numa-6.1.txt").read_text() * dumps)
