"""`run --check`: crashes, sanitizer reports, hangs and leaks, in any process of a run."""

import contextlib
import glob
import json
import os
import re
import signal
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from ..errors import Refusal
from ..faults.census import Census
from ..faults.names import CLOSING_VERBS, DATA_CALLS
from ..trace.backtraces import describe, innermost_module, places
from ..uapi.explanations import say
from ..uapi.session import Kernel, Session
from ..verbs import Call, Context, Resource
from .command import ChildProcess
from .listeners import awaits_a_client

EXIT_MONITOR_VARIABLE = "HCA_EMU_EXIT_MONITOR"
_LIBRARY = "libhca_exit_monitor.so"
_SANITIZERS = ("ASAN", "UBSAN", "TSAN", "MSAN", "LSAN")
_CRASHES = {signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT, signal.SIGTRAP, signal.SIGSYS}
_CLOSING = {*CLOSING_VERBS, "close_device", "rdma_destroy_id", "rdma_destroy_event_channel"}
_NAMES = {
    "open_device": "a context",
    "rdma_create_id": "an rdma_cm id",
    "rdma_create_event_channel": "an rdma_cm event channel",
}
_KEPT_BY_LIBRDMACM = ("open_device", "alloc_pd")
_REPORT_LINES = 12
_LOOKS, _LOOK_SECONDS = 3, 0.3
_DATA_CALLS_LISTED = 2000  # of each verb. After that a long transfer goes on at full speed


class Problem(NamedTuple):
    kind: str  # crash, sanitizer, hang or leak
    identity: str  # the same whenever the same mistake shows
    text: str


class _Made(NamedTuple):
    name: str
    verb: str
    stack: str


def _made_by(call: Call, stack: str) -> tuple[object, str] | None:
    """What the program must now destroy, and its name."""
    made = call.result
    if call.name in _KEPT_BY_LIBRDMACM and innermost_module(stack).startswith("librdmacm."):
        return None
    if call.name == "rdma_get_cm_event":
        return (made.id, "the rdma_cm id of a request") if made.listen_id is not None else None
    if call.name in _NAMES:
        return made, _NAMES[call.name]
    return (made, str(made)) if isinstance(made, Resource) else None


class _Account:
    """What one process has made and not destroyed."""

    def __init__(self, session: Session, host: str) -> None:
        self.who = f"{session.name} on {host}"
        self.held: dict[object, _Made] = {}
        self.abandoned: list[_Made] = []  # still there when it closed their context
        self.tidied = False  # it has destroyed the oldest thing that it held, and made nothing since
        self.last_call = "", ""

    def note_end(self, call: Call, stack: str) -> None:
        if call.name in _CLOSING:
            self.tidied |= call.target is next(iter(self.held), None)
            if call.error is None:
                self._release(call.target)
        elif call.error is None and (made := _made_by(call, stack)):
            self.held[made[0]] = _Made(made[1], call.name, stack)
            self.tidied = False

    def _release(self, gone: object) -> None:
        self.held.pop(gone, None)
        if isinstance(gone, Context):
            orphans = [made for made in self.held if isinstance(made, Resource) and made.context is gone]
            self.abandoned += map(self.held.pop, orphans)


class _Ending(NamedTuple):
    code: int  # negative for a signal
    name: str = ""
    stack: str = ""


class _Dismissals:
    """Who was told to stop while still running."""

    def __init__(self) -> None:
        self.pids: set[int] = set()
        self._gone_before_group: set[int] | None = None  # a signal to a group may have reached anyone else

    def add(self, pid: int, ended: Collection[int]) -> None:
        if pid > 0 and pid not in ended:
            self.pids.add(pid)
        elif pid <= 0 and self._gone_before_group is None:
            self._gone_before_group = set(ended)

    def includes(self, pid: int) -> bool:
        return pid in self.pids or (self._gone_before_group is not None and pid not in self._gone_before_group)


def _read_survey(path: str) -> dict[str, Any]:
    """The answer will replace this file, so it must hold a search's question and nothing else."""
    with contextlib.suppress(ValueError), open(path, "rb") as file:
        if isinstance(wanted := json.load(file), dict) and wanted.keys() == {"calls", "per_site"}:
            return wanted
    raise Refusal(f"use {path}", "--survey is only for `sweep` and `explore`, which make its file")


class ExitMonitor:
    """With `survey`, a JSON file that says which calls to list, it later writes all that it saw to that file."""

    def __init__(self, kernel: Kernel, directory: str, survey: str | None) -> None:
        self._kernel, self._survey = kernel, survey
        self._notes, self._logs = os.path.join(directory, "witness"), os.path.join(directory, "sanitizer")
        self._accounts: dict[Session, _Account] = {}
        self._counts: Counter[str] = Counter()
        self._hangs: list[Problem] = []
        self._found: list[Problem] = []
        self.gave_up = False  # on waiting for the command
        self._refused: dict[object, str] = {}  # the stacks of calls that failed
        wanted: dict[str, Any] = {"calls": [], "per_site": 1} if survey is None else _read_survey(survey)
        self._census = Census(wanted["calls"], wanted["per_site"], lambda: self._stack)
        self._stack = ""
        open(self._notes, "x").close()
        kernel.fabric.faults.calls.listen(self._see, wanted["calls"])

    def environment(self, plain: Mapping[str, str]) -> dict[str, str]:
        library = os.path.join(os.path.dirname(plain["LD_PRELOAD"].rpartition(":")[2]), _LIBRARY)
        logging = {
            name: ":".join(filter(None, [plain.get(name), f"log_path={self._logs}"]))
            for name in (f"{sanitizer}_OPTIONS" for sanitizer in _SANITIZERS)
        }
        return {
            **plain,
            **logging,
            "LD_PRELOAD": f"{plain['LD_PRELOAD']}:{library}",
            EXIT_MONITOR_VARIABLE: self._notes,
        }

    def _see(self, call: Call) -> None:
        session = self._kernel.asking
        if session is None or call.process.in_kernel:
            return
        if session not in self._accounts:
            self._accounts[session] = _Account(session, call.process.host.name)
        account = self._accounts[session]
        self._stack = stack = session.stack
        account.last_call = call.name, stack
        self._census(call)
        self._counts[call.name] += 1
        if self._counts[call.name] == _DATA_CALLS_LISTED and call.name in DATA_CALLS:
            self._kernel.fabric.faults.calls.lose_interest(call.name)

        def note_end(call: Call) -> None:
            account.note_end(call, stack)
            if call.error is not None and self._survey:
                self._refused[call.error] = stack

        call.on_end.append(note_end)

    def _only_servers_remain(self, command: ChildProcess) -> bool:
        """After an injected failure a process has ended, and the command waits for servers that have no client."""
        fabric, users = self._kernel.fabric, {session.pid for session in self._accounts}
        if not any(getattr(fault, "refusal", None) for fault in fabric.faults):
            return False
        parents = command.processes()
        workers = parents.keys() - (set(parents.values()) - users)  # all but the scripts that wait for them
        return bool(workers and users - parents.keys()) and all(
            awaits_a_client(pid, fabric.hosts.values()) for pid in workers
        )

    def watch_for_idle_servers(self, command: ChildProcess, looks: int = 0) -> None:
        """So that a sweep need not sit out its timeout. `looks` counts those in a row that found only servers."""
        if self._survey is not None and command.exit_code is None:
            looks = looks + 1 if self._only_servers_remain(command) else 0
            self.gave_up = looks == _LOOKS
            if not self.gave_up:
                self._kernel.fabric.call_later(_LOOK_SECONDS, self.watch_for_idle_servers, command, looks)

    def note_hang(self, overdue: str, command: ChildProcess) -> None:
        if self.gave_up or self._only_servers_remain(command):
            say("ending the run: a client has given up, and only servers that wait for one are left")
            return
        running = command.processes()
        stuck = [account for session, account in self._accounts.items() if session.pid in running]
        lines = [f"{one.who} last called {one.last_call[0]} at {describe(one.last_call[1])}" for one in stuck]
        text = "\n  ".join([overdue, *lines])
        self._hangs.append(Problem("hang", "\n".join(sorted(lines)), text))

    def conclude(self, command: ChildProcess) -> list[str]:
        """Once every process has ended, a complaint for each problem."""
        self._found = self._problems(command)
        return [] if self._survey else [f"{problem.kind}: {problem.text}" for problem in self._found]

    def _problems(self, command: ChildProcess) -> list[Problem]:
        endings, dismissed, ubsan_reports = self._read_notes()
        for pid, code in command.exit_codes.items():
            endings[pid] = endings.get(pid, _Ending(code))._replace(code=code)
        for pid in command.dismissed:
            dismissed.add(pid, ())
        names = {session.pid: account.who for session, account in self._accounts.items()}
        reports = dict(self._sanitizer_reports(names, ubsan_reports))
        crashes = [
            _crash(names.get(pid) or ending.name or f"process {pid}", ending)
            for pid, ending in endings.items()
            if -ending.code in _CRASHES and pid not in reports
        ]
        leaks: list[Problem] = []
        for session, account in self._accounts.items():
            exited = endings.get(session.pid, _Ending(-1)).code >= 0 and session.pid not in reports and not self._hangs
            # One that was told to stop may go as it is. If it cleans up, though, it should clean up everything.
            excused = not account.tidied and dismissed.includes(session.pid)
            leaks += _leaks(
                account.who, [*account.abandoned, *(account.held.values() if exited and not excused else ())]
            )
        return [*crashes, *reports.values(), *self._hangs, *leaks]

    def _read_notes(self) -> tuple[dict[int, _Ending], _Dismissals, dict[int, str]]:
        endings: dict[int, _Ending] = {}
        ubsan_reports: dict[int, str] = {}  # each process's first
        dismissed = _Dismissals()
        with open(self._notes, errors="replace") as notes:
            for note in notes.read().split("\0")[:-1]:
                header, _, stack = note.partition("\n")
                kind, pid, number, name = header.split(" ", 3)
                if kind == "dismissed":
                    dismissed.add(int(pid), endings)
                elif kind == "ubsan":
                    ubsan_reports.setdefault(int(pid), stack)
                else:
                    before = endings.get(int(pid), _Ending(0))
                    endings[int(pid)] = _Ending(int(number), name or before.name, stack or before.stack)
        return endings, dismissed, ubsan_reports

    def _sanitizer_reports(self, names: Mapping[int, str], noted: Mapping[int, str]) -> Iterator[tuple[int, Problem]]:
        """A process's log has the fuller report, so it goes before what was noted."""
        outputs = dict(noted)
        for path in sorted(glob.glob(f"{glob.escape(self._logs)}.*")):
            pid = int(path.rpartition(".")[2])
            with open(path, errors="replace") as log:
                text = log.read()
            if sanitizer_problem("", text):
                outputs[pid] = text
        for pid, output in outputs.items():
            if problem := sanitizer_problem(names.get(pid, f"process {pid}"), output):
                yield pid, problem

    def write_survey(self, exit_code: int) -> None:
        """If the run then ends with another status than `exit_code`, the failure is not COMMAND's."""
        if self._survey is None:
            return
        faults = {
            str(fault): (fault.matched, fault.fired, self._refused.get(getattr(fault, "refusal", None), ""))
            for fault in self._kernel.fabric.faults
        }
        points = list(self._census.points.items())
        seen = {"problems": self._found, "faults": faults, "points": points, "exit_code": exit_code}
        with open(self._survey, "w") as file:
            json.dump(seen, file)


def sanitizer_problem(who: str, output: str) -> Problem | None:
    """None if the output has no report."""
    start = re.search(r"^.*((ERROR|WARNING): \w+Sanitizer:|:\d+: runtime error:)", output, re.MULTILINE)
    if start is None:
        return None
    lines = [line for line in output[start.start() :].splitlines() if line.strip()]
    summary = next((line for line in lines if line.startswith("SUMMARY:")), lines[0])
    shown = dict.fromkeys([*lines[: min(lines.index(summary), _REPORT_LINES)], summary])
    identity = re.sub(r"0x[0-9a-f]+|==\d+==|pid=\d+|\bT\d+\b", "", "\n".join(shown))
    return Problem("sanitizer", identity, "\n  ".join([f"{who} reported:", *shown]))


def _crash(who: str, ending: _Ending) -> Problem:
    where = f" at {describe(ending.stack)}" if places(ending.stack) else ""
    text = f"{who} died of {signal.Signals(-ending.code).name}{where}"
    return Problem("crash", text, text)


def _leaks(who: str, leaked: list[_Made]) -> Iterator[Problem]:
    counts = Counter((made.verb, made.stack) for made in leaked)
    for made in {(made.verb, made.stack): made for made in leaked}.values():
        others = counts[made.verb, made.stack] - 1
        origin = f"made by {made.verb} at {describe(made.stack)}"
        yield Problem("leak", origin, f"{who} left {made.name}{f' and {others} more' * bool(others)}, {origin}")
