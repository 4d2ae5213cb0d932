"""A quick slice of the corpus. `make corpus` gives the full figures."""

import pytest
from corpus import NAMES, SCREEN, find, load

import hca_emu as hca
from hca_emu.testing import ScheduleFailed, Trial, explore, replay


@pytest.mark.parametrize("name", NAMES)
def test_the_race_is_found_told_in_a_screen_and_replayed(name):
    failure = find(name, seed=0)
    assert failure is not None
    assert 1 <= failure.deviations <= 3
    assert len(failure.story.splitlines()) <= SCREEN

    test, keywords = load(name, fixed=False)
    with pytest.raises(ScheduleFailed) as again:
        replay(test, failure.token, **keywords)
    assert again.value.story == failure.story


@pytest.mark.parametrize("name", NAMES)
def test_the_twin_passes(name):
    twin, keywords = load(name, fixed=True)
    assert explore(twin, 60, **keywords).schedules > 1


@pytest.mark.parametrize("name", NAMES)
def test_the_plain_schedule_is_the_run_of_a_fabric_that_is_not_explored(name):
    test, keywords = load(name, fixed=False)
    packets = []

    def traced(fabric):
        fabric.trace.start()
        test(fabric)
        packets.append((fabric.now_ns, list(map(str, fabric.trace.of(hca.events.PacketSent)))))

    with Trial(**keywords["fabric"]) as fabric:
        traced(fabric)
    explore(traced, 1, **keywords)
    assert packets[0] == packets[1]
