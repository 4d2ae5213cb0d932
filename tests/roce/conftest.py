import pytest
from endpoints import end, pair  # noqa: F401

import hca_emu as hca


@pytest.fixture
def fabric():
    with hca.Fabric(link="roce") as fabric:
        yield fabric
