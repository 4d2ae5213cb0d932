"""Explore the corpus and print the figures. Exits 1 unless every case meets the bar."""

import argparse
import statistics
import sys
import time

from corpus import NAMES, SCREEN, find, load
from hca_emu import load_shim
from hca_emu.testing import explore

ROW = "{:28} {:>6} {:>13} {:>10} {:>6} {:>11}  {}"


def measure(name, seeds, twin_schedules, tell):
    failures = [failure for seed in range(seeds) if (failure := find(name, seed))]
    if failures and tell:
        print(failures[0].story)
    if any(not failure.deviations for failure in failures):
        sys.exit(f"{name} fails on the plain schedule:\n{failures[0]}")
    twin, keywords = load(name, fixed=True)
    started = time.process_time()
    coverage = explore(twin, twin_schedules, **keywords)
    each_ms = 1000 * (time.process_time() - started) / coverage.schedules

    tries = [failure.coverage.schedules for failure in failures] or [0]
    deviations = max((failure.deviations for failure in failures), default=0)
    lines = max((len(failure.story.splitlines()) for failure in failures), default=0)
    found, needed = f"{len(failures)}/{seeds}", f"{statistics.median_low(tries)}/{max(tries)}"
    print(ROW.format(name, found, needed, deviations, lines, f"{each_ms:.2f}", coverage), flush=True)
    return len(failures) >= 0.95 * seeds and lines <= SCREEN


load_shim()
parser = argparse.ArgumentParser(prog="python -m corpus", description=__doc__)
parser.add_argument("names", nargs="*", metavar="CASE", help=", ".join(NAMES))
parser.add_argument("--seeds", type=int, default=20)
parser.add_argument("--twin", type=int, default=10_000, help="schedules for each correct twin")
parser.add_argument("--tell", action="store_true", help="print a story of each case")
options = parser.parse_args()
if unknown := set(options.names) - set(NAMES):
    parser.error(f"there is no case {unknown.pop()}")

print(ROW.format("case", "found", "median/worst", "deviations", "lines", "ms/schedule", "the twin passes"))
missed = [name for name in options.names or NAMES if not measure(name, options.seeds, options.twin, options.tell)]
sys.exit(f"below the bar: {', '.join(missed)}" if missed else 0)
