import contextlib
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hca_emu as hca
from hca_emu.testing import Endpoint, Trial
from hca_emu.testing import strategies as hca_st

quickly = settings(max_examples=40, derandomize=True, deadline=None, database=None)


@quickly
@given(hca_st.qp_attributes(), st.lists(hca_st.work_requests(), max_size=8))
def test_any_requests_succeed_on_any_connection(attributes, requests):
    with Trial() as fabric:
        a, b = Endpoint(fabric, "a"), Endpoint(fabric, "b")
        fabric.connect(a.qp, b.qp, **attributes)
        for request in requests:
            if request.needs_receive:
                b.qp.post_recv(b.mr)
            a.qp.post([request.between(a.mr, b.mr)])
        fabric.run_until_idle()
        assert [wc.ok for wc in a.cq.poll()] == [True] * sum(request.signaled for request in requests)
        assert [wc.ok for wc in b.cq.poll()] == [True] * sum(request.needs_receive for request in requests)


@pytest.mark.parametrize("profile", ["generic", "mthca"])
@pytest.mark.parametrize("qp_type", [hca.QPType.RC, hca.QPType.UC, hca.QPType.UD])
@settings(quickly, max_examples=10)
@given(data=st.data())
def test_attributes_suit_the_type_and_the_profile(qp_type, profile, data):
    with hca.Fabric() as fabric:
        contexts = [fabric.add_host(profile=profile).open() for _ in range(2)]
        qps = [ctx.alloc_pd().create_qp(qp_type, send_cq=ctx.create_cq(256)) for ctx in contexts]
        fabric.connect(*qps, **data.draw(hca_st.qp_attributes(qp_type, profile)))
        assert [qp.state for qp in qps] == [hca.QPState.RTS] * 2


@settings(quickly, max_examples=20)
@given(hca_st.topologies())
def test_every_topology_has_a_path_from_its_first_host_to_its_last(topology):
    with Trial() as fabric:
        first, *_, last = fabric.add_topology(topology)
        assert first.sa.path(last.port.gid).dlid == last.port.lid


def write_under(plan):
    with Trial() as fabric:
        a, b = Endpoint(fabric, "a"), Endpoint(fabric, "b")
        fabric.connect(a.qp, b.qp)
        for fault in plan:
            fabric.faults.add(fault)
        a.buffer[:] = bytes(range(256)) * 32
        a.qp.post_write(a.mr, to=b.mr.remote())
        return a.cq.wait()[0].ok and a.buffer == b.buffer


@quickly
@given(hca_st.fault_plans(["a", "b"], within=1e-5))
def test_a_default_connection_rides_out_survivable_faults(plan):
    assert write_under(plan)


def test_the_other_faults_are_accepted_and_some_break_a_write():
    outcomes = set()

    @quickly
    @given(hca_st.fault_plans(["a", "b"], survivable=False, within=1e-6))
    def run(plan):
        with contextlib.suppress(hca.DeviceError):
            outcomes.add(write_under(plan))

    run()
    assert outcomes == {True, False}


def test_the_manuals_example_passes():
    page = (Path(__file__).parents[2] / "docs" / "testing.md").read_text().partition("### Hypothesis")[2]
    exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0], names := {})
    settings(quickly, max_examples=10)(names["test_any_request_completes"])()
