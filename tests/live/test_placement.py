"""When, and in what order, a message's bytes appear in memory."""

from live.test_programs import cases_of


@cases_of("placement")
def test_placement(run, build, case):
    assert run(build("placement", "-O2"), case).stderr == ""
