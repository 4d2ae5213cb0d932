"""A quick slice of the corpus. `make corpus` gives the full figures."""

import pytest
from corpus import NAMES, SCREEN, find, load

from hca_emu.testing import ScheduleFailed, explore, replay


@pytest.mark.parametrize("name", NAMES)
def test_the_race_is_found_told_in_a_screen_and_replayed(name):
    failure = find(name, seed=0)
    assert failure is not None
    assert 1 <= failure.departures <= 3
    assert len(failure.story.splitlines()) <= SCREEN

    test, keywords = load(name, fixed=False)
    with pytest.raises(ScheduleFailed) as again:
        replay(test, failure.token, **keywords)
    assert again.value.story == failure.story


@pytest.mark.parametrize("name", NAMES)
def test_the_twin_passes(name):
    twin, keywords = load(name, fixed=True)
    assert explore(twin, 100, **keywords).schedules > 1
