"""usage: pyverbs_suite.py DIRECTORY

Runs inside `hca-emu run`: unpacks rdma-core's own suite into DIRECTORY, runs it, and prints the outcomes as JSON.
"""

import gzip
import importlib
import json
import random
import sys
import unittest
from pathlib import Path

INSTALLED = Path("/usr/share/doc/rdma-core/tests")
VENDOR_SPECIFIC = ("test_mlx5", "test_efa", "test_cuda")


class Result(unittest.TestResult):
    def __init__(self):
        super().__init__()
        self.passed = []

    def addSuccess(self, test):
        self.passed.append(test.id())


def unpack(package):
    package.mkdir()
    for file in INSTALLED.glob("*.py"):
        (package / file.name).write_bytes(file.read_bytes())
    for file in INSTALLED.glob("*.py.gz"):
        (package / file.stem).write_bytes(gzip.decompress(file.read_bytes()))
    # The suite's own __init__ imports every vendor's tests.
    (package / "__init__.py").write_text("")


package = Path(sys.argv.pop()) / "tests"
unpack(package)
sys.path[:0] = [str(package), str(package.parent)]
importlib.import_module("args_parser").parser.parse_args()
names = [
    f"tests.{file.stem}" for file in sorted(package.glob("test_*.py")) if not file.name.startswith(VENDOR_SPECIFIC)
]

random.seed(0)
result = Result()
unittest.defaultTestLoader.loadTestsFromNames(names).run(result)
outcomes = {
    "passed": result.passed,
    "skipped": {test.id(): str(reason) for test, reason in result.skipped},
    "failed": {test.id(): trace for test, trace in result.errors + result.failures},
}
print(json.dumps(outcomes))
