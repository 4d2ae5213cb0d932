import pytest

import hca_emu as hca


@pytest.fixture
def fabric():
    with hca.Fabric(seed=1, trace=True) as made:
        yield made
