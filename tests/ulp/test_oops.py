import pytest

import hca_emu as hca
from hca_emu.ulp.kernel import ib_modify_qp, system_call


def test_a_modelled_null_pointer_is_an_oops(fabric):
    host = fabric.add_host()
    with pytest.raises(hca.Oops, match="ib_modify_qp followed a NULL pointer"):
        system_call(host, "ifconfig", lambda: ib_modify_qp(None))
    assert str(host.log).count("ib_modify_qp") == 1


def test_a_mistake_in_python_is_no_oops(fabric):
    host = fabric.add_host()
    with pytest.raises(AttributeError):
        system_call(host, "ifconfig", lambda: {}.get("qp").modify())
    assert not str(host.log)
