"""Run a function again and again, failing each of its fallible calls in turn."""

import contextlib
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from ..check.leaks import describe, leaks
from ..errors import Deadlock
from ..errors.causes import counted
from ..fabric import Fabric
from ..faults import Fault
from ..faults.census import Census, FaultPoint
from ..faults.names import swept_calls
from ..faults.text import parse
from ..trace.callsites import caller, is_users
from ..verbs import Call, Resource

_MOST_SHOWN = 10


class SweepFinding(NamedTuple):
    kind: str  # crash, hang or leak
    text: str
    fault: str | None  # for sweep()'s `only`. None if nothing was failed
    place: object  # of the call that was failed

    def __str__(self) -> str:
        text = self.text.replace("\n", "\n  ")
        if self.fault is None:
            return f"{self.kind}: {text}\n  No call was failed."
        return f"{self.kind}: {text}\n  Failed: {self.fault.split()[1]} at {self.place}\n  Repeat: only={self.fault!r}"


class SweepError(AssertionError):
    def __init__(self, findings: list[SweepFinding], runs: int) -> None:
        headline = f"{counted('finding', len(findings))} in {counted('run', runs)}:"
        super().__init__("\n".join([headline, *map(str, findings[:_MOST_SHOWN])]))
        self.findings = findings


class SweepResult(NamedTuple):
    calls: int  # fallible ones, in a run with none failed
    failed: list[FaultPoint]  # one in each of the other runs


class _Overdue(BaseException):
    pass


def _stack() -> tuple[object, ...]:
    return tuple((frame.f_code, line) for frame, line in traceback.walk_stack(sys._getframe()))


def _here() -> object:
    return caller() or "a task of the library"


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


class _SweepRun:
    """The function once, on a fresh fabric."""

    def __init__(self, fabric: Fabric, fault: str | None, expected: tuple[type[BaseException], ...]) -> None:
        self._fabric, self._expected = fabric, expected
        self._text = fault
        self._place: object = None
        self._id_origins: dict[object, object] = {}
        self.findings: dict[str, SweepFinding] = {}  # by what is the same whenever the same mistake shows
        fabric.registry.locate = lambda thing: _here()  # for kernel code too, so that ULPs can be swept
        fabric.hooks.calls.append(lambda call: call.on_end.append(self._note_place))
        self._fault = None if fault is None else _add_before_hosts(fabric, fault)

    @property
    def fired(self) -> bool:
        return self._fault is not None and self._fault.fired > 0

    def _note_place(self, call: Call) -> None:
        if call.name == "rdma_create_id":
            self._id_origins[call.result] = _here()
        if self.fired and self._place is None:
            self._place = _here()

    def _find(self, kind: str, identity: str, text: str) -> None:
        self.findings[f"{kind} {identity}"] = SweepFinding(kind, text, self._text, self._place)

    def perform(self, function: Callable[[Fabric], object], timeout: float) -> None:
        scheduler = self._fabric.scheduler

        def give_up() -> None:
            headline = f"it was still running after {timeout:g} s."
            scheduler.fail(_Overdue("\n  ".join([headline, *scheduler.describe_waits()])))

        scheduler.call_later(timeout, give_up, background=True)
        with contextlib.closing(self._fabric):
            with self._judging():
                function(self._fabric)
            for task in scheduler.tasks:
                task.cancel()
            while scheduler.tasks and not self.findings and not self._unwind():
                pass
            if not self.findings:
                self._find_leaks()

    def _find_leaks(self) -> None:
        for leak in leaks(self._fabric):
            context = leak.thing.context if isinstance(leak.thing, Resource) else leak.thing
            if not context.from_boot:
                self._find("leak", f"{type(leak.thing)} {leak.origin}", describe([leak])[0])
        for host in self._fabric.hosts.values():
            for cm_id in host.rdma_cm.ids if "rdma_cm" in vars(host) else ():
                origin = self._id_origins.get(cm_id, "a connection request")
                self._find("leak", f"id {origin}", f"{cm_id}, created at {origin}")

    def _unwind(self) -> bool:
        with self._judging():
            self._fabric.run_until_idle()
            return True
        return False

    @contextlib.contextmanager
    def _judging(self) -> Iterator[None]:
        try:
            yield
        except (Deadlock, _Overdue) as error:
            if not self.fired:
                raise (error if isinstance(error, Deadlock) else TimeoutError(str(error))) from None
            self._find("hang", str(error).partition("\n")[2], str(error))
        except Exception as error:
            if not self.fired:
                raise
            if not any(isinstance(cause, self._expected) for cause in _causes(error)):
                frames = traceback.extract_tb(error.__traceback__)
                where = next((frame for frame in reversed(frames) if is_users(frame.filename)), frames[-1])
                place = f"{type(error).__name__} at {where.filename}:{where.lineno}"
                self._find("crash", place, f"{place}: {error}")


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
    """Call function(fabric) once as it is, and once more for each creating verb or rdma_cm call, with that one failed.

    It may return, or raise one of `expected` or something `from` one, as long as it leaves nothing open. Anything else
    is a finding, and findings raise SweepError. `also` names more calls, or the groups "posts" and "allocations".
    """
    __tracebackhide__ = True
    census = Census(swept_calls(also), per_site, _stack)
    findings: dict[str, SweepFinding] = {}

    def run(fault: str | None) -> bool:
        fabric = make_fabric()
        if fault is None:
            fabric.faults.calls.listen(census, census.names)
        trial = _SweepRun(fabric, fault, expected)
        trial.perform(function, timeout)
        findings.update({key: finding for key, finding in trial.findings.items() if key not in findings})
        return trial.fired

    if only is None:
        run(None)
    faults = [only] if only else [f"fail {point.call} {errno} {point.scope(persistent)}" for point in census.points]
    if not faults:
        raise ValueError("there is nothing to sweep: the function made no fallible call on the fabric it was given")
    for fault in faults:
        if not run(fault):
            raise RuntimeError(f"`{fault}` never fired: the function must do the same each time that it is called")
    if findings:
        raise SweepError(list(findings.values()), len(faults) + (only is None))
    return SweepResult(census.total, list(census.points))
