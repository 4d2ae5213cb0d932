"""What `hca-emu ctl wait` can wait for. Each condition gives what it found, or raises NotYet with how things stand."""

import contextlib
import math
import os
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .._engine import DATA_CALLS_COUNTED
from .._engine.enums import PortState, QPState
from ..core.host import KernelHost
from ..errors import Refusal
from ..host import program_number
from ..host.base import BaseHost
from ..uapi import procfs
from ..uapi.schema import malformed
from ..verbs import BaseQP, Call
from .arguments import with_arguments
from .listeners import rdma_cm_listeners, tcp_listeners

if TYPE_CHECKING:
    from ..uapi.session import Session
    from .control import ControlledKernel

_CallCounts = Counter[tuple[BaseHost, int, str | int]]  # by host, owner, and name or data call number
_CONDITIONS = ("call", "qp", "port", "listener", "fault")
_LONGEST_SECONDS = 1e9
_POLL_SECONDS = 0.005  # for what changes behind the supervisor's back: TCP sockets, and the data path


class NotYet(Exception):
    pass


class Waits:
    def __init__(self, kernel: "ControlledKernel") -> None:
        self._kernel = kernel
        self._pending: dict[int, Callable[[], dict[str, object] | None]] = {}  # by the pipe that takes the answer
        self._polling = False
        self.longest = math.inf  # in seconds
        self._calls: _CallCounts = Counter()
        kernel.fabric.hooks.calls.append(lambda call: call.on_end.append(self._count))
        kernel.on_leave.append(lambda session: self._calls.update(self._data_calls(session)))

    def begin(self, condition: str, timeout: float, pids: list[int], arguments: dict[str, Any]) -> int:
        """Returns a pipe, on which the answer will come. It comes early if one of `pids` ends."""
        if condition not in _CONDITIONS:
            raise malformed(f"there is no condition {condition!r}")
        if not 0 <= timeout <= _LONGEST_SECONDS:
            raise Refusal("wait", f"the timeout is {timeout}", f"keep it between 0 and {_LONGEST_SECONDS:g} seconds")
        timeout = min(timeout, self.longest)
        scheduler = self._kernel.fabric.scheduler
        deadline_ns, probe = scheduler.deadline(timeout), with_arguments(getattr(self, f"_{condition}"), arguments)
        assert deadline_ns is not None

        def outcome() -> dict[str, object] | None:
            ended = next(filter(_has_ended, pids), None)
            try:
                return {"found": probe()}
            except NotYet as state:
                if ended:
                    return {"ended": f"process {ended} has ended, and {state}"}
                return {"timeout": f"waited {timeout:g} s, and {state}"} if scheduler.now_ns >= deadline_ns else None

        outcome()  # which refuses bad arguments
        theirs, ours = os.pipe()
        self._pending[ours] = outcome
        return theirs

    def review(self) -> None:
        """Called at each turn of the loop, so that a state which one request leaves is seen before the next."""
        for pipe, outcome in list(self._pending.items()):
            try:
                answer = outcome()
            except Refusal as refusal:  # what it waits for has gone, as a device does when it is removed
                answer = {"refused": str(refusal)}
            if answer is not None:
                import json

                del self._pending[pipe]
                with contextlib.suppress(BrokenPipeError), open(pipe, "w") as file:
                    json.dump(answer, file)
        if self._pending and not self._polling:
            self._polling = True
            self._kernel.fabric.call_later(_POLL_SECONDS, setattr, self, "_polling", False)

    def _count(self, call: Call) -> None:
        if self._kernel.asking is not None and not call.process.in_kernel:
            self._calls[call.process.host, program_number(call.process.name), call.name] += 1

    def _data_calls(self, session: "Session") -> _CallCounts:
        counts, owner = self._kernel.fabric.engine.data_call_counts(session.space), program_number(session.name)
        return Counter({(host, owner, call): count for host in session.processes for call, count in enumerate(counts)})

    def _hosts(self, name: str | None) -> list[KernelHost]:
        return list(self._kernel.fabric.hosts.values()) if name is None else [self._kernel.host(name)]

    # The conditions

    def _call(self, name: str, count: int, host: str | None, program: str | None) -> int:
        from ..faults.names import DATA_CALLS, OBSERVABLE_CALLS, call_named

        name = call_named("wait for a call", name, OBSERVABLE_CALLS)
        calls, hosts = self._calls, self._hosts(host)
        key = DATA_CALLS.index(name) if name in DATA_CALLS else name
        if name in DATA_CALLS:
            if count > DATA_CALLS_COUNTED:
                why = f"a process counts only its first {DATA_CALLS_COUNTED} calls of each data verb"
                raise Refusal("wait for a call", why, "wait for a fault that has nth=N")
            calls = sum(map(self._data_calls, self._kernel.sessions), calls)
        made = sum(
            number
            for (where, owner, called), number in calls.items()
            if called == key and where in hosts and (program is None or owner == program_number(program))
        )
        if made < count:
            raise NotYet(f"{name} has been called {made} time(s), not {count}")
        return made

    def _qp(self, state: str, count: int, host: str | None, program: str | None) -> list[int]:
        wanted = QPState[_choose("QP state", state, QPState)]
        hosts, owner = self._hosts(host), None if program is None else program_number(program)
        sessions = (one for one in self._kernel.sessions if owner in (None, program_number(one.name)))
        contexts = (context for one in sessions for context in one.event_files if context.device.host in hosts)
        qps = [qp for context in contexts for qp in context.resources if isinstance(qp, BaseQP)]
        if len(found := [qp.qp_num for qp in qps if qp.state is wanted]) < count:
            states = ", ".join(f"{number} in {state}" for state, number in Counter(qp.state for qp in qps).items())
            raise NotYet(f"there are not {count} QP(s) in {wanted}, but {states or 'none at all'}")
        return found[:count]

    def _port(self, state: str, host: str | None) -> None:
        wanted = PortState[_choose("port state", state, PortState)]
        for port in (host.port for host in self._hosts(host)):
            if port.state is not wanted:
                raise NotYet(f"{port} is {port.state}, not {wanted}")

    def _listener(self, port: int | None, host: str | None, tcp: bool) -> int:
        if tcp and port is None:
            raise Refusal("wait for a TCP listener", "no port was given", "give the one that the program listens on")
        hosts = self._hosts(host)
        ports = tcp_listeners() if tcp else [number for host in hosts for number in rdma_cm_listeners(host)]
        if found := [number for number in ports if port in (None, number)]:
            return found[0]
        hint = "; there is a TCP listener, which --tcp waits for" if not tcp and port in tcp_listeners() else ""
        raise NotYet(f"no {'TCP' if tcp else 'rdma_cm'} listener has come{f' on port {port}' if port else ''}{hint}")

    def _fault(self, number: int, count: int) -> int:
        fault = self._kernel.fabric.faults.numbered(number)
        if fault.fired < count:
            raise NotYet(f"`{fault}` has fired {fault.fired} time(s), not {count}")
        return fault.fired


def _has_ended(pid: int) -> bool:
    try:
        return not procfs.status_of(pid).is_alive
    except (FileNotFoundError, ProcessLookupError):
        return True


def _choose(noun: str, name: str, states: type[QPState] | type[PortState]) -> str:
    from ..faults.options import choose

    return choose("wait", noun, name, states.__members__)
