"""The working part of the pytest plugin, which is registered once a test uses the `fabric` fixture.

A search runs the whole test for each schedule, function-scoped fixtures included, without reporting it. pytest then
runs the test once more in its usual way, under the shrunk schedule if one failed, and that run is the one reported.
"""

import dataclasses
import os
import re
import shlex
import zlib
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any, Literal

import pytest

from ..check.report import FindingsError, paragraphs, parse_names
from ..explore.replays import Diverged, Replay, unrepeatable
from ..explore.schedule import Schedule
from ..explore.search import Coverage, Search, Settings
from ..explore.story import last_activity, story
from ..explore.tokens import Token, TokenError, name_code
from ..explore.trial import Trial
from ..fabric import Fabric

_SCHEDULES_PER_SHARD = 250  # at least
_PAGE_NAME_CHARS = 120
_SHARD_ID = re.compile(r"\[shard\d+of\d+\]$|(?<=\[)shard\d+of\d+-|-shard\d+of\d+")


@dataclasses.dataclass
class _TestRun:
    """The state of the run of a test that is under way."""

    schedule: Schedule | None = None
    trial: Trial | None = None
    failure: BaseException | None = None
    skipped: bool = False
    is_hidden: bool = False  # one of a search's
    is_in_body: bool = False  # so a report that is made now is a subtest's
    search: Search | None = None  # that led to this run
    expected: str = ""  # the failure that the search met


_RUN = pytest.StashKey[_TestRun]()
_TIME_LIMIT = pytest.StashKey[Any]()
_BAD_MARKER = pytest.StashKey[str]()


def _whole_test(nodeid: str) -> str:
    return _SHARD_ID.sub("", nodeid)


def _name_in_tokens(item: pytest.Item) -> str:
    """It does not depend on where pytest was started."""
    return item.path.name + "::" + _whole_test(item.nodeid).partition("::")[2]


def _settings(node: pytest.Item) -> Settings | None:
    """None if the test is not to be explored. The command line overrules the marker."""
    marker, option = node.get_closest_marker("hca_explore"), node.config.option
    if option.hca_replay is not None or option.hca_explore == 0 or (marker is None and option.hca_explore is None):
        return None
    try:
        settings = Settings(*marker.args, **marker.kwargs) if marker else Settings()
    except (TypeError, ValueError, OSError) as error:
        node.stash[_BAD_MARKER] = f"bad hca_explore marker: {error}"
        return None
    given = {"schedules": option.hca_explore, "seed": option.hca_seed}
    return dataclasses.replace(settings, **{name: value for name, value in given.items() if value is not None})


def shard(metafunc: pytest.Metafunc) -> None:
    """Under xdist, turn a long search into a test for each worker."""
    workers = getattr(metafunc.config, "workerinput", {}).get("workercount", 1)
    if workers > 1 and "hca_shard" in metafunc.fixturenames and (settings := _settings(metafunc.definition)):
        count = min(workers, settings.schedules // _SCHEDULES_PER_SHARD)
        if count > 1:
            ids = [f"shard{index + 1}of{count}" for index in range(count)]
            metafunc.parametrize("hca_shard", [(index, count) for index in range(count)], indirect=True, ids=ids)


def select_for_replay(config: pytest.Config, items: list[pytest.Item]) -> None:
    """Keep the test that the token is from or, if that was renamed, the only one that was asked for."""
    try:
        token = Token.parse(config.option.hca_replay)
    except TokenError as error:
        raise pytest.UsageError(f"--hca-replay: {error}") from None
    candidates = [item for item in items if _uses_fabric(item)]
    named = [item for item in candidates if name_code(_name_in_tokens(item)) == token.test]
    chosen = candidates if len(candidates) == 1 else named
    if not chosen:
        raise pytest.UsageError("--hca-replay: the token is not from any of these tests: name the one to run it on")
    config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
    items[:] = chosen


def _uses_fabric(item: pytest.Item) -> bool:
    return "hca_shard" in getattr(item, "fixturenames", ())


def provide_fabric(request: pytest.FixtureRequest) -> Iterator[Fabric]:
    __tracebackhide__ = True
    run, config = request.node.stash.setdefault(_RUN, _TestRun()), request.config
    strictness = list(request.node.iter_markers("hca_strict"))
    options = {
        "check_leaks": config.getini("hca_check_leaks"),
        "strict": config.option.hca_strict or config.getini("hca_strict") or bool(strictness),
    }
    for marker in reversed(list(request.node.iter_markers("hca_fabric"))):
        if marker.args:
            raise TypeError("the hca_fabric marker takes only keywords, such as sm=False")
        options |= marker.kwargs
    silenced = parse_names(config.getini("hca_silence")) | parse_names(options.pop("silence", ()))
    for marker in strictness:
        if marker.args or marker.kwargs.keys() - {"silence"}:
            raise TypeError('the hca_strict marker takes only silence=, such as silence="cq-too-small"')
        silenced |= parse_names(marker.kwargs.get("silence", ()))
    run.trial = trial = Trial(run.schedule, silence=silenced, **options)
    if config.option.hca_timeline is not None:
        trial.keep_for_a_timeline()
    yield trial.fabric
    if run.failure is not None or run.skipped:
        trial.abort()
        return
    trial.finish()
    if run.expected:
        raise unrepeatable(run.expected)
    if isinstance(run.schedule, Replay) and (diverged := run.schedule.divergence()):
        raise diverged


@pytest.hookimpl(optionalhook=True, tryfirst=True)
def pytest_timeout_set_timer(item: pytest.Item, settings: Any) -> None:
    if not settings.func_only:
        item.stash[_TIME_LIMIT] = settings


def _restart_time_limit(item: pytest.Item) -> None:
    """pytest-timeout's limit is meant for one run of a test, not for a whole search."""
    if _TIME_LIMIT in item.stash:
        item.config.hook.pytest_timeout_cancel_timer(item=item)
        item.config.hook.pytest_timeout_set_timer(item=item, settings=item.stash[_TIME_LIMIT])


class _SilentHooks:
    """A test's hooks, without those through which its subtests would report themselves or start a debugger."""

    def __init__(self, hooks: object) -> None:
        self._hooks = hooks

    def __getattr__(self, name: str) -> Any:
        if name in ("pytest_runtest_logreport", "pytest_exception_interact"):
            return lambda **_: None
        return getattr(self._hooks, name)


def _run_unreported(item: pytest.Item, run: _TestRun) -> None:
    """Fixtures of wider scope stay, because the item's parent stands in for the next test."""
    item.stash[_RUN] = run

    def phase(when: Literal["setup", "call", "teardown"], **arguments: object) -> bool:
        hook = getattr(item.ihook, f"pytest_runtest_{when}")
        stops = (pytest.exit.Exception, KeyboardInterrupt)
        call = pytest.CallInfo.from_call(lambda: hook(item=item, **arguments), when, reraise=stops)
        return bool(item.ihook.pytest_runtest_makereport(item=item, call=call).passed)

    hooks_for = item.session.gethookproxy
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(item.session, "gethookproxy", lambda path: _SilentHooks(hooks_for(path)))
        if phase("setup"):
            phase("call")
        phase("teardown", nextitem=item.parent)
    _restart_time_limit(item)
    item._report_sections.clear()
    item.user_properties.clear()
    item._initrequest()  # type: ignore[attr-defined]
    if getattr(item, "cls", None) is not None:  # a method gets a new instance
        vars(item).pop("_instance", None)
        vars(item).pop("_obj", None)


def _search(item: pytest.Item, settings: Settings) -> _TestRun:
    class Skipped(Exception):
        pass

    def attempt(schedule: Schedule) -> BaseException | None:
        _run_unreported(item, run := _TestRun(schedule, is_hidden=True))
        if run.trial is None or (run.skipped and not schedule.deviations):
            raise Skipped
        return run.failure

    part = getattr(item, "callspec", None) and item.callspec.params.get("hca_shard")  # type: ignore[attr-defined]
    search = Search(attempt, dataclasses.replace(settings, shard=part or settings.shard))
    try:
        failing = search.run(item.nodeid)
    except Skipped:
        return _TestRun()
    if failing is None:
        return _TestRun(search=search)
    return _TestRun(Replay(Token.of(_name_in_tokens(item), failing)), search=search, expected=repr(search.error))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item: pytest.Item) -> None:
    if not _uses_fabric(item):
        return
    if item.config.option.hca_replay is not None:
        item.stash[_RUN] = _TestRun(Replay(Token.parse(item.config.option.hca_replay)))
    elif settings := _settings(item):
        properties = list(item.user_properties)
        item.stash[_RUN] = _search(item, settings)
        item.user_properties += properties


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    __tracebackhide__ = True
    if _BAD_MARKER in item.stash:
        pytest.fail(item.stash[_BAD_MARKER], pytrace=False)
    if item.get_closest_marker("hca_explore") and not _uses_fabric(item):
        pytest.fail("hca_explore needs a test that uses the fabric fixture; see also hca_emu.testing.explore", False)
    run = item.stash.get(_RUN, _TestRun())
    run.is_in_body = True
    try:
        yield
    finally:
        run.is_in_body = False
    run = item.stash.get(_RUN, run)  # the body itself may have asked for the fixture
    if run.trial and run.failure is None:
        run.trial.await_tasks()
        if run.trial.fabric.findings.strict:
            run.trial.fabric.findings.check()


def _command(item: pytest.Item, run: _TestRun) -> str:
    path = os.path.relpath(item.path, item.config.invocation_params.dir)
    words = ["pytest", f"{path}::{_whole_test(item.nodeid).partition('::')[2]}"]
    if item.config.option.hca_strict:
        words.append("--hca-strict")
    if isinstance(run.schedule, Replay):
        words.append(f"--hca-replay={run.schedule.token}")
    return shlex.join(words)


def page_path(item: pytest.Item) -> Path | None:
    """The page for --hca-timeline, if that is given. Tests whose names differ only in punctuation get a page each."""
    if item.config.option.hca_timeline is None:
        return None
    directory: Path = item.config.invocation_params.dir / item.config.option.hca_timeline
    name = re.sub(r"[^\w.-]+", "-", f"{item.path.stem}-{item.name}", flags=re.ASCII).strip("-.")[:_PAGE_NAME_CHARS]
    return directory / f"{name}-{zlib.crc32(item.nodeid.encode(errors='replace')):08x}.html"


def _draw_timeline(item: pytest.Item, trial: Trial, path: Path, summary: str) -> str:
    """Gives the page's path, or why there is none."""
    from ..render.timeline import write_timeline

    try:
        write_timeline(trial.fabric.trace.recorded(), path, title=_whole_test(item.nodeid), story=summary)
    except OSError as error:
        return str(error)
    return str(path)


def _sections(item: pytest.Item, run: _TestRun, trial: Trial, error: BaseException) -> Iterator[tuple[str, str]]:
    summary = f"{type(error).__name__}: {error}"
    if isinstance(replay := run.schedule, Replay) and not isinstance(error, Diverged):
        opening = run.search.discovery if run.search else replay.caveat()
        summary = str(replay.divergence() or opening + story(replay, trial.fabric, error))
        yield "the schedule", summary
    yield from last_activity(trial.fabric).items()
    if not isinstance(error, FindingsError) and (found := list(trial.fabric.findings)):
        yield "findings", "\n".join(paragraphs(found))
    if path := page_path(item):
        yield "timeline", _draw_timeline(item, trial, path, summary)
    yield "to run it again", _command(item, run)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
    report = yield
    if (run := item.stash.get(_RUN, None)) is None:
        return report
    if call.excinfo is not None and (report.failed or (hasattr(report, "wasxfail") and not run.is_in_body)):
        run.failure = run.failure or call.excinfo.value
        if run.trial and (run.schedule is None or run.schedule.reported):
            report.sections += _sections(item, run, run.trial, call.excinfo.value)
            if isinstance(run.schedule, Replay):
                report.hca_summary = _command(item, run)
    if not run.is_in_body:
        run.skipped |= report.skipped
    elif run.is_hidden:
        report.outcome = "passed"  # or pytest counts this subtest against the run that it reports
    if call.when == "teardown":
        del item.stash[_RUN]
        if run.failure is None and run.search is not None:
            report.hca_coverage = tuple(run.search.coverage)
        elif run.failure is None and isinstance(run.schedule, Replay):
            report.hca_summary = f"passed. {run.schedule.caveat()}".strip()
    return report


def summarize(reports: list[pytest.TestReport]) -> Iterator[str]:
    shards: dict[str, list[Coverage]] = {}
    for report in reports:
        if hasattr(report, "hca_coverage"):
            shards.setdefault(_whole_test(report.nodeid), []).append(Coverage(*report.hca_coverage))
    summaries = {_whole_test(report.nodeid): report.hca_summary for report in reports if hasattr(report, "hca_summary")}
    for test, coverages in shards.items():
        if test not in summaries:
            yield f"{test} passed {Coverage.of_shards(coverages)}"
    for test, text in summaries.items():
        yield f"{test} {text}" if text.startswith("passed") else f"{test} failed:\n  {text}"
