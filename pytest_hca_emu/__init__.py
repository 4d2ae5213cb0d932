"""The pytest plugin's options and fixtures.

pytest imports this in every session, so it lies outside hca_emu and imports that only for tests that use a fabric.
"""

import argparse
import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from hca_emu import Fabric
    from hca_emu.testing import Pair
    from hca_emu.testing.live import LiveFabric


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) >> 62:
        raise argparse.ArgumentTypeError(f"expected a whole number such as 1000, not {text!r}")
    return int(text)


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("hca-emu").addoption
    add("--hca-explore", type=_count, metavar="N", help="run each test that uses a fabric under up to N schedules")
    add("--hca-seed", type=_count, metavar="N", help="explore other schedules than those of seed 0")
    add("--hca-replay", metavar="TOKEN", help="run only the test that failed with this token, under its schedule")
    add("--hca-strict", action="store_true", help="fail tests that have findings: misuse that hardware often lets pass")
    parser.addini("hca_strict", "fail tests that have findings", type="bool", default=False)
    parser.addini("hca_silence", "names of findings that are not to be reported", type="args")
    add("--hca-timeline", metavar="DIRECTORY", help="draw a timeline page there for each failed test with a fabric")
    parser.addini("hca_check_leaks", "fail tests that leave objects open or tasks running", type="bool", default=True)

    parser.addini("hca_shim", "run pyverbs and libibverbs code on the tests' fabrics", type="bool", default=False)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """A conftest.py may import the code under test."""
    if early_config.getini("hca_shim"):
        from hca_emu import load_shim

        try:
            load_shim()
        except (OSError, RuntimeError) as error:
            raise pytest.UsageError(f"hca_shim: {error}") from None


def pytest_configure(config: pytest.Config) -> None:
    for marker in (
        "live_fabric(**options): give the live_fabric fixture options of `hca-emu run`, such as hosts=3",
        "hca_explore(schedules=1000, seed=0, max_delay=0.01, max_steps=None): run the test under many schedules",
        "hca_strict(silence=()): fail the test if it has findings other than those named",
        "hca_fabric(check_leaks=True, **keywords): make the fabric fixture as Fabric(**keywords)",
    ):
        config.addinivalue_line("markers", marker)
    if (directory := config.option.hca_timeline) is not None:
        try:
            (config.invocation_params.dir / directory).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise pytest.UsageError(f"--hca-timeline: cannot make {directory}: {error.strerror}") from None


def _activate(config: pytest.Config) -> None:
    from hca_emu.testing import plugin

    if not config.pluginmanager.is_registered(plugin):
        config.pluginmanager.register(plugin)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "hca_shard" in metafunc.fixturenames:
        from hca_emu.testing import plugin

        plugin.shard(metafunc)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if config.option.hca_replay is not None:
        from hca_emu.testing import plugin

        plugin.select_for_replay(config, items)
    if any("hca_shard" in getattr(item, "fixturenames", ()) or "hca_explore" in item.keywords for item in items):
        _activate(config)


def pytest_terminal_summary(terminalreporter: "pytest.TerminalReporter", config: pytest.Config) -> None:
    reports = [
        report
        for group in terminalreporter.stats.values()
        for report in group
        if hasattr(report, "hca_coverage") or hasattr(report, "hca_summary")
    ]
    if reports or config.option.hca_explore:
        from hca_emu.testing import plugin

        terminalreporter.section("hca-emu")
        for line in list(plugin.summarize(reports)) or ["No test that uses the fabric fixture was explored."]:
            terminalreporter.line(line)


@pytest.fixture
def hca_shard() -> None:
    """For hca-emu's own use: xdist's workers get a part of a long search each through it."""


@pytest.fixture
def fabric(request: pytest.FixtureRequest, hca_shard: None) -> Iterator["Fabric"]:
    """A fresh fabric in virtual time. Leaks, faults that never fired and failed tasks fail the test."""
    from hca_emu.testing import plugin

    __tracebackhide__ = True
    _activate(request.config)
    yield from plugin.provide_fabric(request)


@pytest.fixture
def rc_pair(fabric: "Fabric") -> "Pair":
    """Hosts `client` and `server`, each with a ctx, pd, channel, cq, mr, buffer and a connected RC qp."""
    from hca_emu.testing import Pair

    return Pair(fabric)


@pytest.fixture
def live_fabric(request: pytest.FixtureRequest) -> Iterator["LiveFabric"]:
    """A fabric for real processes. Programs that fail unnoticed, and faults that never fired, fail the test."""
    from hca_emu.testing.live import LiveFabric
    from hca_emu.testing.plugin import page_path

    __tracebackhide__ = True
    marker, failed_before = request.node.get_closest_marker("live_fabric"), request.session.testsfailed
    options = dict(marker.kwargs if marker else {})
    if page := None if "timeline" in options else page_path(request.node):
        options["timeline"] = page
    with contextlib.closing(LiveFabric(**options)) as live:
        yield live
        if request.session.testsfailed > failed_before:
            print(live.report() + (f"\ntimeline: {page}" if page else ""))
            return
        live.check()
    if page:
        page.unlink(missing_ok=True)
