"""The fixture, explore() and sweep() share one leak checker, so they agree."""

import pytest

from hca_emu.testing import LeakError, SweepError, Trial, excuse, leaks, note_origins, sweep


def forgets_a_listener(fabric):
    fabric.add_host().rdma_cm.listen(7000)


LISTENER = rf"rdma_cm id \S*:7000 at node0, created at .*test_leaks.py:{forgets_a_listener.__code__.co_firstlineno + 1}"


def test_a_leaked_listener_fails_the_fixture(pytester):
    pytester.makepyfile(test_it="def test_it(fabric):\n    fabric.add_host().rdma_cm.listen(7000)")
    result = pytester.runpytest()
    result.assert_outcomes(passed=1, errors=1)
    result.stdout.fnmatch_lines(["*1 object left open*", "*rdma_cm id *:7000 at node0, created at test_it.py:2"])


def test_a_leaked_listener_fails_a_trial_and_a_sweep_alike():
    with pytest.raises(LeakError, match=LISTENER), Trial() as fabric:
        forgets_a_listener(fabric)
    with pytest.raises(SweepError, match=LISTENER):
        sweep(forgets_a_listener)


def test_an_id_that_the_user_makes_in_the_kernel_is_a_leak_too(fabric):
    host = fabric.add_host()
    listener = host.rdma_cm.listen(7000, process=host.kernel)
    assert [finding.kind for finding in leaks(fabric)] == ["leak"]
    excuse(listener)
    assert leaks(fabric) == []


def test_a_leak_in_a_loop_is_one_finding(fabric):
    note_origins(fabric)
    context = fabric.add_host().open()
    for _ in range(3):
        context.alloc_pd()
    _, pds = leaks(fabric)
    assert (pds.times, pds.place.source) == (3, "context.alloc_pd()")
    assert pds.text.startswith("PD 1 at node0 and 2 more, created at ")
