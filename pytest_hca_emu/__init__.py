"""The pytest plugin's options and fixtures.

pytest imports this in every session, so it lies outside hca_emu and imports that only for tests that use a fabric.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from hca_emu import Fabric
    from hca_emu.testing import Pair


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini("hca_check_leaks", "fail tests that leave objects open or tasks running", type="bool", default=True)

    parser.addini("hca_shim", "run pyverbs and libibverbs code on the tests' fabrics", type="bool", default=False)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """A conftest.py may import the code under test."""
    if early_config.getini("hca_shim"):
        from hca_emu import load_shim

        try:
            load_shim()
        except (OSError, RuntimeError) as error:
            raise pytest.UsageError(f"hca_shim: {error}") from None


@pytest.fixture
def fabric(request: pytest.FixtureRequest) -> Iterator["Fabric"]:
    """A fresh fabric in virtual time. Leaks, faults that never fired and failed tasks fail the test."""
    from hca_emu import Fabric
    from hca_emu.testing import check_leaks, note_origins

    with Fabric() as made:
        note_origins(made)
        yield made
        if request.config.getini("hca_check_leaks"):
            check_leaks(made)


@pytest.fixture
def rc_pair(fabric: "Fabric") -> "Pair":
    """Hosts `client` and `server`, each with a ctx, pd, channel, cq, mr, buffer and a connected RC qp."""
    from hca_emu.testing import Pair

    return Pair(fabric)
