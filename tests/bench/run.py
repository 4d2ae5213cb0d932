"""Time the emulator beside each reference, in turns, and print medians and ratios. Run it on an idle machine.

If the first word is "wide", time every feature at two sizes instead.
"""

import argparse
import os
import statistics
import sys
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import fat_tree
import in_process
import in_python
import programs
import wide


class Row(NamedTuple):
    name: str
    unit: str
    ours: Callable[[], float]
    reference_name: str
    reference: Callable[[], float]
    target: str


def bandwidth(tool, size, label):
    ours, reference = partial(programs.perftest_bandwidth, tool, size), partial(programs.ucx_bandwidth, size)
    return Row(f"{tool}, {label}", "MiB/s", ours, "UCX tag_bw", reference, ">= 1")


def latency(tool, reference_name, reference, target):
    return Row(f"{tool}, 8 B", "us", partial(programs.perftest_latency, tool), reference_name, reference, target)


def on_fat_tree(name, command):
    ours, reference = partial(fat_tree.ours, command), partial(fat_tree.on_ibsim, command)
    return Row(f"{name}, 648 hosts", "ms", ours, "the same on ibsim", reference, "<= 0.5")


ROWS = [
    latency("ib_send_lat", "fi_pingpong -p shm", programs.libfabric_latency, "<= 0.5"),
    latency("ib_write_lat", "process_vm_writev", programs.process_vm_latency, "<= 1"),
    latency("ib_read_lat", "process_vm_writev", programs.process_vm_latency, "<= 1"),
    Row("ib_send_bw, 8 B", "M/s", programs.perftest_rate, "UCX tag_bw", programs.ucx_rate, ">= 0.7"),
    *(
        bandwidth(tool, size, label)
        for tool in ("ib_write_bw", "ib_read_bw", "ib_send_bw")
        for size, label in ((1 << 16, "64 KiB"), (1 << 20, "1 MiB"))
    ),
    on_fat_tree("opensm -o", fat_tree.OPENSM),
    on_fat_tree("ibnetdiscover", fat_tree.IBNETDISCOVER),
    Row("Python ping-pong, one loop", "k/s", in_python.one_loop, "SimPy", in_python.simpy_ping_pong, ">= 2"),
    Row("Python ping-pong, two tasks", "k/s", in_python.two_tasks, "SimPy", in_python.simpy_ping_pong, ">= 1"),
    Row("Python WRITE, 1 MiB", "MiB/s", in_python.write, "memcpy", in_python.memcpy, ">= 0.8"),
    Row("pyverbs ping-pong, two tasks", "k/s", in_process.two_tasks, "SimPy", in_python.simpy_ping_pong, "none"),
    Row("pyverbs WRITE, 1 MiB", "MiB/s", in_process.write, "memcpy", in_python.memcpy, "none"),
    Row("new fabric, one message", "us", in_python.new_fabric, "an empty test", in_python.empty_test, "<= 1"),
    Row("an explored schedule", "us", in_python.explored_schedule, "an empty test", in_python.empty_test, "<= 3"),
    Row("hca-emu run -- true", "ms", programs.empty_run, "python -c pass", programs.empty_python, "<= 6"),
]


HEADINGS = ["Work", "Ours", "Reference", "Its figure", "Ratio", "Target"]
ROUNDS = 5


def cells(row, rounds):
    pairs = [(row.ours(), row.reference()) for _ in range(rounds)]
    ours, theirs = (statistics.median(figures) for figures in zip(*pairs, strict=True))
    shown = [f"{figure:,.{0 if figure >= 100 else 2}f} {row.unit}" for figure in (ours, theirs)]
    return [row.name, shown[0], row.reference_name, shown[1], f"{ours / theirs:.2f}", row.target]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the rows whose names contain one of these")
    parser.add_argument("--rounds", type=int)
    options = parser.parse_args()
    table, words = sys.modules[__name__], options.words
    if words[:1] == ["wide"]:
        table, words = wide, words[1:]
    rows = [row for row in table.ROWS if not words or any(word in row.name for word in words)]
    if not rows:
        parser.error(f"no row's name contains {' or '.join(words)}")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each command compiles the package anew
    print("|", " | ".join(table.HEADINGS), f"|\n{'|---' * len(table.HEADINGS)}|")
    for row in rows:
        print("|", " | ".join(table.cells(row, options.rounds or table.ROUNDS)), "|", flush=True)


if __name__ == "__main__":
    main()
