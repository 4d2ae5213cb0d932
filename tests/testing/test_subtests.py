"""Only the run that pytest reports shows its subtests, however many runs a search makes."""

import pytest

pytestmark = pytest.mark.skipif(not hasattr(pytest, "Subtests"), reason="subtests came with pytest 9")

RACE = """
import pytest

@pytest.mark.hca_explore(schedules=50)
def test_race(fabric, subtests):
    order, lock = [], fabric.lock()

    def note(name):
        with lock:
            order.append(name)

    for task in [fabric.spawn(note, name) for name in "ab"]:
        task.join()
    with subtests.test("skipped"):
        pytest.skip("not today")
    with subtests.test("order"):
        assert CHECK
"""


def test_subtests_that_pass_are_reported_once_and_a_skipped_one_does_not_end_the_search(pytester):
    pytester.makepyfile(RACE.replace("CHECK", "len(order) == 2"))
    result = pytester.runpytest("-v")
    result.assert_outcomes(passed=1, skipped=1)
    assert result.stdout.str().count("SUBPASSED") == 1
    result.stdout.fnmatch_lines(["*test_race passed *schedules*"])


def test_a_subtest_that_loses_a_race_fails_once_with_its_token(pytester):
    pytester.makepyfile(RACE.replace("CHECK", "order == ['a', 'b']"))
    result = pytester.runpytest("-v")
    result.assert_outcomes(failed=2, skipped=1)
    result.stdout.fnmatch_lines(["*contains 1 failed subtest", "*--hca-replay=*"])
