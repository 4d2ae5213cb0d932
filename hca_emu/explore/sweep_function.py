"""`hca_emu.testing.sweep`, whose trials each call a function on a fresh fabric."""

import contextlib
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from ..check import Finding
from ..check.leaks import leaks, note_origins
from ..errors import Deadlock
from ..errors.causes import counted
from ..fabric import Fabric
from ..faults import Fault
from ..faults.census import Census, FaultPoint
from ..faults.names import swept_calls
from ..faults.text import parse
from ..trace.callsites import CallSite, caller, is_users
from .sweep import Sweep, TrialResult

_MOST_SHOWN = 10


class SweepError(AssertionError):
    """A sweep had findings.

    Attributes:
        findings: Each mistake once, with the first `fault` that showed it.
    """

    def __init__(self, findings: list[Finding], runs: int, reports: list[str]) -> None:
        headline = f"{counted('finding', len(findings))} in {counted('run', runs)}:"
        super().__init__("\n".join([headline, *reports[:_MOST_SHOWN]]))
        self.findings = findings


class SweepResult(NamedTuple):
    """What a sweep without findings tried.

    Attributes:
        calls: How many fallible calls the function makes when none is failed.
        failed: The call that was failed in each of the other runs.
    """

    calls: int
    failed: list[FaultPoint]


class _Overdue(BaseException):
    pass


def _stack() -> tuple[object, ...]:
    return tuple((frame.f_code, line) for frame, line in traceback.walk_stack(sys._getframe()))


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _add_before_hosts(fabric: Fabric, text: str) -> Fault:
    """The function has yet to add the host that the fault names."""
    action, arguments, options = parse(text, 0)
    if action != "fail" or "host" not in options:
        raise ValueError(f"{text!r} is not the fault of a sweep's finding")
    host = options.pop("host")
    fault = fabric.faults.fail(*arguments, when=lambda call: call.process.host.name == host, **options)
    fault.text = text
    return fault


def _judge(error: BaseException, expected: tuple[type[BaseException], ...]) -> Iterator[Finding]:
    if isinstance(error, Deadlock | _Overdue):
        yield Finding("hang", str(error), "hang " + str(error).partition("\n")[2])
    elif not any(isinstance(cause, expected) for cause in _causes(error)):
        frames = traceback.extract_tb(error.__traceback__)
        where = next((frame for frame in reversed(frames) if is_users(frame.filename)), frames[-1])
        raised = f"{type(error).__name__} at {where.filename}:{where.lineno}"
        yield Finding("crash", f"{raised}: {error}".replace("\n", "\n  "), f"crash {raised}")


def _errors_of(function: Callable[[Fabric], object], fabric: Fabric, timeout: float) -> Iterator[BaseException]:
    """Call the function, then cancel the tasks that it left and let them unwind. Yields whatever is raised."""
    scheduler = fabric.scheduler

    def give_up() -> None:
        headline = f"it was still running after {timeout:g} s."
        scheduler.fail(_Overdue("\n  ".join([headline, *scheduler.describe_waits()])))

    scheduler.call_later(timeout, give_up, background=True)
    try:
        function(fabric)
    except (Exception, _Overdue) as error:
        yield error
    for task in scheduler.tasks:
        task.cancel()
    while scheduler.tasks:
        try:
            fabric.run_until_idle()
            return
        except (Exception, _Overdue) as error:
            yield error


def sweep(
    function: Callable[[Fabric], object],
    *,
    also: Iterable[str] = (),
    errno: int | str = "ENOMEM",
    per_site: int = 3,
    persistent: bool = False,
    expected: tuple[type[BaseException], ...] = (OSError,),
    timeout: float = 3600,
    only: str | None = None,
    make_fabric: Callable[[], Fabric] = Fabric,
) -> SweepResult:
    """Call `function(fabric)` once as it is, then once for each creating verb or rdma_cm call, with that one failed.

    Args:
        function: It must do the same each time, and leave nothing open however it ends.
        also: More calls to fail, such as "modify_qp", or the groups "posts" and "allocations".
        errno: What the calls fail with.
        per_site: How many calls to fail at a call site that is in a loop: the first ones, and the last.
        persistent: Once a process's verb has failed, it keeps failing.
        expected: What the function may raise once a call has failed, directly or as a `from` cause.
        timeout: The virtual seconds after which a run counts as hung.
        only: A finding's `fault`, to repeat just that run.
        make_fabric: Makes the fabric of each run.

    Returns:
        The calls that were made, and those that were failed.

    Raises:
        SweepError: Some run crashed, hung or leaked.
        ValueError: The function made no fallible call.
        RuntimeError: A call of the first run did not come again.
    """
    __tracebackhide__ = True
    census = Census(swept_calls(also), per_site, _stack)

    def run_trial(text: str | None) -> TrialResult:
        findings: list[Finding] = []
        failed: list[CallSite | None] = []  # the site of the call that was failed, once there is one

        def note_site(call: object) -> None:
            if fault and fault.fired and not failed:
                failed.append(caller())

        with contextlib.closing(make_fabric()) as fabric:
            note_origins(fabric)
            fabric.faults.calls.listen(lambda call: call.on_end.append(note_site), ())
            fault = _add_before_hosts(fabric, text) if text else None
            if fault is None:
                fabric.faults.calls.listen(census, census.names)
            for error in _errors_of(function, fabric, timeout):
                if not (fault and fault.fired):
                    raise TimeoutError(str(error)) if isinstance(error, _Overdue) else error
                if findings := list(_judge(error, expected)):
                    break
            site = next(iter(failed), None)
            findings = [finding._replace(place=site) for finding in findings or leaks(fabric, ulps=True)]
        failed_at = str(site or "a task of the library") if fault and fault.fired else None
        return TrialResult(findings, failed_at, f"only={text!r}" if text else "", list(census.points))

    swept = Sweep(run_trial, lambda progress: None)
    reports = list(swept.fail({only: f"`{only}`"}) if only else swept.fail_all(errno, persistent))
    if swept.missed:
        raise RuntimeError(f"{swept.missed[0]} never fired: the function must do the same each time that it is called")
    if swept.findings:
        raise SweepError(list(swept.findings.values()), 1 + len(swept.points), reports)
    return SweepResult(census.total, swept.points)
