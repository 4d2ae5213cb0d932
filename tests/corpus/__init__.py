"""Small ULPs that each hold one race, with the twin that does not.

A case is a module in cases/ with `run(fabric, fixed)`, and optionally FABRIC, the keywords for its fabric.
"""

import functools
import importlib
from pathlib import Path

from hca_emu import load_shim
from hca_emu.testing import ScheduleFailed, explore

NAMES = sorted(path.stem for path in Path(__file__).with_name("cases").glob("*.py"))
SCREEN = 24

load_shim()


def load(name, fixed):
    """A test, and the keywords for exploring or replaying it."""
    module = importlib.import_module(f"corpus.cases.{name}")
    test = functools.partial(module.run, fixed=fixed)
    test.__name__ = name
    return test, {"fabric": getattr(module, "FABRIC", {})}


def find(name, seed, schedules=1000):
    """The ScheduleFailed that exploring the buggy one raises, or None."""
    test, keywords = load(name, fixed=False)
    try:
        explore(test, schedules, seed=seed, **keywords)
    except ScheduleFailed as failure:
        return failure
    return None
