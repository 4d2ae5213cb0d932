import re

import pytest

RACE = """
import pytest

@pytest.fixture
def log():
    return []

def test_order(fabric, log):
    fabric.add_host("a").log.write("a line of the kernel's")
    for name in "xy":
        fabric.spawn(log.append, name, name=name)
    fabric.run()
    assert log == ["x", "y"]

def test_another(fabric):
    pass

def test_without_a_fabric():
    pass
"""

BUSY = """
import pytest

@pytest.mark.hca_explore(500)
@pytest.mark.parametrize("count", [5])
def test_busy(fabric, count):
    for _ in range(count):
        fabric.spawn(fabric.sleep, 1e-3)
    fabric.run()
"""


def token_of(result):
    return re.search(r"--hca-replay=(hca1-\w+)", result.stdout.str())[1]


def test_a_session_without_fabrics_does_not_import_the_package(pytester):
    pytester.makepyfile("import sys\ndef test_it(): assert not [m for m in sys.modules if m.startswith('hca_emu')]")
    pytester.runpytest_subprocess().assert_outcomes(passed=1)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("fabric.add_host('a').open().alloc_pd()", "*PD 1 at a, created at test_it.py:2"),
        ("rc_pair.client.pd.reg_mr(8)", "*1 object left open*"),
        ("fabric.faults.drop(mad='cm.REP')", "*`drop mad=cm.REP` never fired*"),
        ("fabric.spawn(lambda: 1 / 0)", "*ZeroDivisionError*"),
        ("fabric.spawn(rc_pair.client.cq.wait)", "*wait waits for a completion on CQ*"),
    ],
)
def test_what_a_test_leaves_behind_fails_it(pytester, body, words):
    pytester.makepyfile(test_it=f"def test_it(fabric, rc_pair):\n    {body}")
    result = pytester.runpytest()
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    result.stdout.fnmatch_lines([words])


def test_what_is_closed_in_time_or_allowed_is_no_leak(pytester):
    pytester.makepyfile("""
        import pytest

        @pytest.fixture
        def ctx(fabric):
            with fabric.add_host().open() as ctx:
                yield ctx

        def test_closed_by_a_fixture(ctx):
            ctx.alloc_pd()

        def test_closed_as_a_daemon_unwinds(fabric):
            def serve():
                with fabric.add_host().open() as ctx:
                    ctx.get_async_event()
            fabric.spawn(serve, daemon=True)
            fabric.sleep(1)

        def test_the_kernels_own(rc_pair):
            rc_pair.client.host.sa.path(rc_pair.server.host.port.gid)

        @pytest.mark.hca_fabric(check_leaks=False, sm=False)
        def test_allowed(fabric):
            assert fabric.add_host().open().query_port().lid == 0
    """)
    pytester.runpytest().assert_outcomes(passed=4)


def test_a_failure_is_not_buried_under_its_leaks(pytester):
    pytester.makepyfile("def test_it(fabric):\n    fabric.add_host().open()\n    assert False")
    pytester.runpytest().assert_outcomes(failed=1, errors=0)


def test_a_report_ends_with_events_logs_and_a_command_that_replays_only_that_test(pytester):
    pytester.makepyfile(test_it=RACE)
    pytester.runpytest().assert_outcomes(passed=3)

    found = pytester.runpytest("--hca-explore=50")
    found.assert_outcomes(failed=1, passed=2)
    story = "1. At 0 s, x is held up for 1 ns as it starts."
    sections = ["*- the schedule -*", story, "*- last events -*", "*- kernel log of a -*", "*a line of the kernel's"]
    found.stdout.fnmatch_lines([*sections, "pytest test_it.py::test_order --hca-replay=hca1-*"])
    found.stdout.fnmatch_lines(["*test_another passed 1 schedule, exhaustively*"])

    again = pytester.runpytest(f"--hca-replay={token_of(found)}")
    again.assert_outcomes(failed=1, deselected=2)
    again.stdout.fnmatch_lines([story])


def test_a_leak_that_only_one_schedule_has_is_found_and_placed(pytester):
    leaky = RACE.replace('assert log == ["x", "y"]', 'log == ["x", "y"] or fabric.hosts["a"].open().alloc_pd()')
    pytester.makepyfile(test_it=leaky)
    result = pytester.runpytest("--hca-explore=50")
    result.stdout.fnmatch_lines(["1. At 0 s, x is held up*", "Then LeakError*", "*PD 1 at a, created at test_it.py:12"])


def test_a_replay_of_changed_code_says_that_it_diverged(pytester):
    pytester.makepyfile(test_it=RACE)
    token = token_of(pytester.runpytest("--hca-explore=50"))
    pytester.makepyfile(test_it=RACE.replace("name=name", "name=name * 2"))
    result = pytester.runpytest(f"--hca-replay={token}")
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    result.stdout.fnmatch_lines(["*the replay diverged: only 0 of its 1 deviation*"])


def test_each_schedule_gets_fresh_fixtures_and_wider_ones_are_kept(pytester):
    pytester.makepyfile("""
        import pytest

        made = []

        @pytest.fixture(scope="module")
        def wide():
            made.append("wide")

        class TestIt:
            @pytest.mark.hca_explore(20)
            def test_it(self, fabric, wide, tmp_path, capsys):
                assert not list(tmp_path.iterdir()) and not vars(self) and fabric.now == 0
                (tmp_path / "used").touch()
                self.used = True
                made.append("run")
                for _ in range(6):
                    fabric.spawn(lambda: None)

        def test_after():
            assert made == ["wide"] + ["run"] * 21
    """)
    pytester.runpytest().assert_outcomes(passed=2)


def test_skips_and_expected_failures_keep_their_meaning(pytester):
    marked = RACE.replace("def test_order", "@pytest.mark.xfail(strict=True)\ndef test_order")
    pytester.makepyfile(marked.replace("    pass", "    pytest.skip()"))
    pytester.runpytest("--hca-explore=50").assert_outcomes(xfailed=1, skipped=2)


def test_a_failure_that_does_not_repeat_still_fails(pytester):
    pytester.makepyfile("runs = []\ndef test_it(fabric):\n    runs.append(1)\n    assert len(runs) > 1")
    result = pytester.runpytest("--hca-explore=5")
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    result.stdout.fnmatch_lines(["*a schedule failed, and passed when it was run again*"])


def test_a_time_limit_starts_afresh_for_each_schedule(pytester):
    pytester.makepyfile("""
        import signal, pytest

        @pytest.mark.timeout(1000, method="signal")
        @pytest.mark.hca_explore(5)
        def test_it(fabric):
            left, _ = signal.setitimer(signal.ITIMER_REAL, 500)
            assert left > 500
            for _ in range(3):
                fabric.spawn(lambda: None)
    """)
    pytester.runpytest_subprocess().assert_outcomes(passed=1)


def test_xdist_shares_a_search_among_its_workers(pytester):
    pytester.makepyfile(test_busy=BUSY, test_it=RACE)
    result = pytester.runpytest_subprocess("-n2", "-v", "-k", "busy or order", "--hca-explore=500")
    result.stdout.fnmatch_lines(["*PASSED*test_busy*shard2of2*"])
    result.stdout.fnmatch_lines(["test_busy.py::test_busy[[]5[]] passed 500 schedules*"])
    pytester.runpytest(f"--hca-replay={token_of(result)}").assert_outcomes(failed=1, deselected=3)


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ("--hca-explore=many", "*expected a whole number*"),
        ("--hca-replay=hca1-abcdefgh", "*cut short or mistyped*"),
        ("--hca-replay=hca2-abcdefgh", "*version 2*upgrade*"),
    ],
)
def test_a_bad_option_is_a_usage_error(pytester, option, words):
    pytester.makepyfile(RACE)
    result = pytester.runpytest(option)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines([words])


@pytest.mark.parametrize(
    ("marker", "fixtures", "words"),
    [("hca_explore", "", "*needs a test that uses the fabric*"), ("hca_explore(0)", "fabric", "*schedules*")],
)
def test_a_misused_marker_fails_its_test_alone(pytester, marker, fixtures, words):
    pytester.makepyfile(f"import pytest\n@pytest.mark.{marker}\ndef test_it({fixtures}): pass\ndef test_next(): pass")
    result = pytester.runpytest()
    result.assert_outcomes(failed=1, passed=1)
    result.stdout.fnmatch_lines([words])
