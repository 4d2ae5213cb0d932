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

from ..check import Finding
from ..check.leaks import Ledger
from ..errors import Refusal
from ..faults.census import Census
from ..faults.names import CLOSING_VERBS, DATA_CALLS
from ..trace.backtraces import describe, user_frames
from ..uapi.explanations import say
from ..uapi.session import Session
from ..verbs import Call
from .command import ChildProcess
from .control import ControlledKernel
from .listeners import awaits_a_client

EXIT_MONITOR_VARIABLE = "HCA_EMU_EXIT_MONITOR"
_LIBRARY = "libhca_exit_monitor.so"
_SANITIZERS = ("ASAN", "UBSAN", "TSAN", "MSAN", "LSAN")
_CRASHES = {signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT, signal.SIGTRAP, signal.SIGSYS}
_CLOSING = {*CLOSING_VERBS, "close_device", "rdma_destroy_id", "rdma_destroy_event_channel"}
_REPORT_LINES = 12
_POLLS, _POLL_SECONDS = 3, 0.3
_DATA_CALLS_LISTED = 2000  # of each verb. After that a long transfer goes on at full speed


class _Exit(NamedTuple):
    code: int  # negative for a signal
    name: str = ""
    stack: str = ""


class _StopRequests:
    """The processes that were sent SIGTERM, SIGINT or SIGHUP while they were still running."""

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


def _read_trial_file(path: str) -> dict[str, Any]:
    """The answer will replace this file, so it must hold what a search wrote and nothing else."""
    with contextlib.suppress(ValueError), open(path, "rb") as file:
        if isinstance(wanted := json.load(file), dict) and wanted.keys() == {"calls", "per_site"}:
            return wanted
    raise Refusal(f"use {path}", "--trial-file is only for `sweep` and `explore`, which make its file")


class ExitMonitor:
    """In a trial of `sweep` or `explore`, `trial_file` says which calls to list, and later gets all that was seen."""

    def __init__(self, kernel: ControlledKernel, directory: str, trial_file: str | None) -> None:
        self._kernel, self._trial_file = kernel, trial_file
        self._notes, self._logs = os.path.join(directory, "exits"), os.path.join(directory, "sanitizer")
        self._ledgers: dict[Session, Ledger] = {}
        self._counts: Counter[str] = Counter()
        self._hangs: list[Finding] = []
        self._found: list[Finding] = []
        self.gave_up = False  # on waiting for the command
        self._refused: dict[object, str] = {}  # the stacks of calls that failed
        wanted: dict[str, Any] = {"calls": [], "per_site": 1} if trial_file is None else _read_trial_file(trial_file)
        self._census = Census(wanted["calls"], wanted["per_site"], lambda: kernel.asking and kernel.asking.stack)
        open(self._notes, "x").close()
        kernel.fabric.faults.calls.listen(self._on_call, wanted["calls"])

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

    def _on_call(self, call: Call) -> None:
        session = self._kernel.asking
        if session is None or call.process.in_kernel:
            return
        if session not in self._ledgers:
            self._ledgers[session] = Ledger(f"{session.name} on {call.process.host.name}")
        stack = session.stack
        self._ledgers[session].note_call(call, stack, closes=call.name in _CLOSING)
        self._census(call)
        self._counts[call.name] += 1
        if self._counts[call.name] == _DATA_CALLS_LISTED and call.name in DATA_CALLS:
            self._kernel.fabric.faults.calls.lose_interest(call.name)

        def note_end(call: Call) -> None:
            if call.error is not None and self._trial_file:
                self._refused[call.error] = stack

        call.on_end.append(note_end)

    def _only_servers_remain(self, command: ChildProcess) -> bool:
        """After an injected failure a process has ended, and the command waits for servers that have no client."""
        fabric, users = self._kernel.fabric, {session.pid for session in self._ledgers}
        if not any(getattr(fault, "refusal", None) for fault in fabric.faults):
            return False
        parents = command.processes()
        workers = parents.keys() - (set(parents.values()) - users)  # all but the scripts that wait for them
        return bool(workers and users - parents.keys()) and all(
            awaits_a_client(pid, fabric.hosts.values()) for pid in workers
        )

    def watch_for_idle_servers(self, command: ChildProcess, polls: int = 0) -> None:
        """So that a sweep need not sit out its timeout. `polls` counts those in a row that found only servers."""
        if self._trial_file is not None and command.exit_code is None:
            polls = polls + 1 if self._only_servers_remain(command) else 0
            self.gave_up = polls == _POLLS
            if not self.gave_up:
                self._kernel.fabric.call_later(_POLL_SECONDS, self.watch_for_idle_servers, command, polls)

    def note_hang(self, overdue: str, command: ChildProcess) -> None:
        if self.gave_up or self._only_servers_remain(command):
            say("ending the run: a client has given up, and only servers that wait for one are left")
            return
        running = command.processes()
        stuck = [ledger for session, ledger in self._ledgers.items() if session.pid in running]
        lines = [f"{one.who} last called {one.last_call[0]} at {describe(one.last_call[1])}" for one in stuck]
        text = "\n  ".join([overdue, *lines])
        self._hangs.append(Finding("hang", text, "\n".join(["hang", *sorted(lines)])))

    def conclude(self, command: ChildProcess) -> list[str]:
        """Once every process has ended, a complaint for each finding."""
        exits, told_to_stop, ubsan_reports = self._read_notes()
        for pid, code in command.exit_codes.items():
            exits[pid] = exits.get(pid, _Exit(code))._replace(code=code)
        for pid in command.told_to_stop:
            told_to_stop.add(pid, ())
        names = {session.pid: ledger.who for session, ledger in self._ledgers.items()}
        reports = dict(self._sanitizer_reports(names, ubsan_reports))
        crashes = [
            _crash(names.get(pid) or status.name or f"process {pid}", status)
            for pid, status in exits.items()
            if -status.code in _CRASHES and pid not in reports
        ]
        leaks: list[Finding] = []
        for session, ledger in self._ledgers.items():
            exited = exits.get(session.pid, _Exit(-1)).code >= 0 and session.pid not in reports and not self._hangs
            # A process that was told to stop need not clean up. If it starts to, though, it must finish.
            excused = not ledger.has_cleaned_up and told_to_stop.includes(session.pid)
            leaks += ledger.leaks(at_exit=exited and not excused)
        self._found = [*crashes, *reports.values(), *self._hangs, *leaks]
        return [] if self._trial_file else list(map(str, self._found))

    def _read_notes(self) -> tuple[dict[int, _Exit], _StopRequests, dict[int, str]]:
        exits: dict[int, _Exit] = {}
        ubsan_reports: dict[int, str] = {}  # each process's first
        told_to_stop = _StopRequests()
        with open(self._notes, errors="replace") as notes:
            for note in notes.read().split("\0")[:-1]:
                header, _, stack = note.partition("\n")
                kind, pid, number, name = header.split(" ", 3)
                if kind == "told_to_stop":
                    told_to_stop.add(int(pid), exits)
                elif kind == "ubsan":
                    ubsan_reports.setdefault(int(pid), stack)
                else:
                    before = exits.get(int(pid), _Exit(0))
                    exits[int(pid)] = _Exit(int(number), name or before.name, stack or before.stack)
        return exits, told_to_stop, ubsan_reports

    def _sanitizer_reports(self, names: Mapping[int, str], noted: Mapping[int, str]) -> Iterator[tuple[int, Finding]]:
        """A process's log has the fuller report, so it comes later, to replace what was noted."""
        outputs = list(noted.items())
        for path in sorted(glob.glob(f"{glob.escape(self._logs)}.*")):
            with open(path, errors="replace") as log:
                outputs.append((int(path.rpartition(".")[2]), log.read()))
        for pid, output in outputs:
            if finding := sanitizer_finding(names.get(pid, f"process {pid}"), output):
                yield pid, finding

    def write_trial_file(self, exit_code: int) -> None:
        """If the run then ends with another status than `exit_code`, the failure is not COMMAND's."""
        if self._trial_file is None:
            return
        faults = {
            str(fault): (fault.matched, fault.fired, self._refused.get(getattr(fault, "refusal", None), ""))
            for fault in self._kernel.fabric.faults
        }
        points = list(self._census.points.items())
        seen = {"findings": self._found, "faults": faults, "points": points, "exit_code": exit_code}
        with open(self._trial_file, "w") as file:
            json.dump(seen, file)


def sanitizer_finding(who: str, output: str) -> Finding | None:
    """None if the output has no report."""
    start = re.search(r"^.*((ERROR|WARNING): \w+Sanitizer:|:\d+: runtime error:)", output, re.MULTILINE)
    if start is None:
        return None
    lines = [line for line in output[start.start() :].splitlines() if line.strip()]
    summary = next((line for line in lines if line.startswith("SUMMARY:")), lines[0])
    shown = dict.fromkeys([*lines[: min(lines.index(summary), _REPORT_LINES)], summary])
    identity = re.sub(r"0x[0-9a-f]+|==\d+==|pid=\d+|\bT\d+\b", "", "\n".join(shown))
    return Finding("sanitizer", "\n  ".join([f"{who} reported:", *shown]), f"sanitizer {identity}")


def _crash(who: str, status: _Exit) -> Finding:
    where = f" at {describe(status.stack)}" if user_frames(status.stack) else ""
    text = f"{who} died of {signal.Signals(-status.code).name}{where}"
    return Finding("crash", text, f"crash {text}")
