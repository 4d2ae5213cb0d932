from pathlib import Path

import c_library
import pytest


@pytest.fixture
def source():
    return Path(__file__).with_name("library.c")


@pytest.fixture
def library(source):
    return c_library.load(source)


@pytest.fixture
def hosts(fabric, library):
    """Two hosts, on which the library's ends 0 and 1 are connected."""
    made = [fabric.add_host(name) for name in "ab"]
    for side, host in enumerate(made):
        host.run(library.open_end, side)
    library.connect_ends()
    return made
