"""One run, from building its fabric to the end of its last process."""

import contextlib
import errno
import gc
import os
import re
import resource
import signal
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ..check.report import paragraphs
from ..device import Profile
from ..errors import InputError
from ..errors.causes import counted
from ..errors.internal import InternalError
from ..fabric import Fabric
from ..fabric.topology import Topology
from ..uapi.explanations import Explanations, say
from ..uapi.session import Session
from ..uapi.shim import find_shim
from . import HOST_VARIABLE
from .command import ChildProcess, send_signal
from .control import ControlledKernel
from .environment import program_environment, run_directory
from .loop import Loop
from .server import Server

if TYPE_CHECKING:
    from .exit_monitor import ExitMonitor

_GRACE_SECONDS = 1  # between SIGTERM and SIGKILL, for processes that outlive COMMAND
_LINGER_SECONDS = 0.2
_NOT_FOUND, _NOT_EXECUTABLE, TIMED_OUT = 127, 126, 124


class RunOptions(NamedTuple):
    hosts: int
    topology: Topology | None  # in place of `hosts`
    profile: Profile
    device_name: str
    link: str
    mtu: int | None  # of an Ethernet
    sm_delay: float | None  # None for no subnet manager
    memlock: str | None
    host_state: str | None  # the path of a kernel log
    seed: int
    verbose: bool
    faults: Sequence[str]
    check: bool
    strict: bool
    silence: Sequence[str]
    timeout: float | None
    trial_file: str | None  # a file through which sweep and explore ask about the run


def _build_fabric(options: RunOptions) -> Fabric:
    if not re.fullmatch(r"\w[\w.-]{0,62}", options.device_name, re.ASCII):
        raise InputError(f"a device name is 1 to 63 letters, digits, '_', '.' or '-', not {options.device_name!r}")
    memory = None
    if options.host_state is not None:
        from ..host.pages import MemoryState

        memory = MemoryState.from_log(options.host_state)
    fabric = Fabric(
        seed=options.seed,
        link=options.link,
        mtu=options.mtu,
        sm=options.sm_delay == 0,
        live=True,
        strict=options.strict,
        silence=options.silence,
    )
    each: dict[str, Any] = {
        "profile": options.profile,
        "device_name": options.device_name,
        "memory": memory,
        "memlock": options.memlock,
    }
    if options.topology is None:
        for _ in range(options.hosts):
            fabric.add_host(**each)
    elif not fabric.add_topology(options.topology, **each):
        raise InputError("the topology has only switches, and so no host to run on")
    if options.sm_delay:
        fabric.sm.start(after=options.sm_delay)
    return fabric


def supervise(argv: Sequence[str], options: RunOptions, on_start: Callable[[], object]) -> int:
    """Returns COMMAND's exit code, which is negative for a signal. The caller's signals stay blocked.

    `on_start` is called once COMMAND is running, when nothing about the run can be refused any more.
    """
    shim = find_shim()
    fabric = _build_fabric(options)
    explanations = Explanations(streaming=options.verbose)
    fabric.on_explanation = explanations.add
    if options.verbose:
        fabric.findings.on_finding = lambda finding: say(f"finding {finding}")
    kernel = ControlledKernel(fabric, explanations)
    kernel.host(os.environ.get(HOST_VARIABLE, ""))
    for text in options.faults:
        fabric.faults.add(text)

    command = ChildProcess()
    loop = Loop(fabric.scheduler, kernel.waits.review)
    loop.watch(command.signal_fd, command.handle_signals)
    with contextlib.ExitStack() as running, run_directory() as directory:
        kernel.poller, kernel.directory = loop, directory
        socket_path = os.path.join(directory, "socket")
        Server(loop, socket_path, lambda pid: Session(kernel, pid))
        environment = program_environment(shim, directory, socket_path)
        monitor = _start_exit_monitor(kernel, directory, options)
        try:
            command.start(argv, monitor.environment(environment) if monitor else environment)
        except OSError as error:
            say(f"cannot run {argv[0]}: {error.strerror}")
            return _NOT_FOUND if error.errno == errno.ENOENT else _NOT_EXECUTABLE
        running.enter_context(_errors_are_ours())
        try:
            on_start()
            _raise_descriptor_limit()
            _collect_garbage_promptly()
            exit_code = _await_command(command, loop, options.timeout, monitor)
            if exit_code:
                explanations.print_latest()
            if monitor:  # A server that is on its way out gets to finish, so that what it leaks is seen.
                loop.run_until(lambda: not command.leftovers(), _LINGER_SECONDS)
            _terminate_leftovers(command, loop)
        finally:
            command.kill_leftovers()
        complaints = monitor.conclude(command) if monitor else []
        used_ip = os.path.exists(f"{socket_path}.ip")  # which the shim's socket() makes
        if fabric.has_faults:
            complaints += [f"the fault {complaint}" for complaint in fabric.faults.complaints()]
        complaints += _report_findings(kernel, options, used_ip)
        exit_code = exit_code or int(bool(complaints))
        if monitor:
            monitor.write_trial_file(exit_code)
    for complaint in complaints:
        say(complaint)
    return exit_code


@contextlib.contextmanager
def _errors_are_ours() -> Iterator[None]:
    """Once COMMAND runs, bad input is refused in a reply. So here even a ValueError or an OSError is our own fault."""
    try:
        yield
    except Exception as error:
        raise InternalError from error


def _report_findings(kernel: ControlledKernel, options: RunOptions, used_ip: bool) -> list[str]:
    """Returns a complaint if they are to fail the run."""
    findings = kernel.fabric.findings
    kernel.fabric.auditor.conclude()
    is_inspection = kernel.device_was_inspected and not used_ip  # and not a fallback on TCP after a probe
    if not (kernel.device_was_opened or is_inspection):
        findings.add("no-device-opened", None, None, "nothing in this run opened a device, so it tested no RDMA")
    found = list(findings)
    for paragraph in () if options.verbose else paragraphs(found):
        say(f"finding {paragraph}")
    return [f"--strict fails the run for its {counted('finding', len(found))}"] if found and options.strict else []


def _start_exit_monitor(kernel: ControlledKernel, directory: str, options: RunOptions) -> "ExitMonitor | None":
    if not (options.check or options.trial_file):
        return None
    from .exit_monitor import ExitMonitor

    if options.timeout is not None:  # or a script that waits for a server which has given up would seem to hang
        kernel.waits.longest = options.timeout / 2
    return ExitMonitor(kernel, directory, options.trial_file)


def _await_command(command: ChildProcess, loop: Loop, seconds: float | None, monitor: "ExitMonitor | None") -> int:
    if monitor:
        monitor.watch_for_idle_servers(command)
    loop.run_until(lambda: command.exit_code is not None or (monitor and monitor.gave_up), seconds)
    if command.exit_code is not None:
        return command.exit_code
    overdue = f"the command was still running after {seconds or 0:g} s"
    if monitor:
        monitor.note_hang(overdue, command)
    else:
        say(overdue)
    return TIMED_OUT


def _raise_descriptor_limit() -> None:
    """The supervisor holds a few for each process, context and channel. COMMAND keeps the limit that it was given."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _collect_garbage_promptly() -> None:
    """What a dead process held is old and cyclic, and Python would let some 15 MB of it gather before looking."""
    gc.freeze()
    gc.set_threshold(700, 2, 2)


def _terminate_leftovers(command: ChildProcess, loop: Loop) -> None:
    """Their devices work on while they clean up."""
    asked: set[int] = set()

    def ended() -> bool:
        leftovers = command.leftovers()
        for pid in leftovers - asked:
            send_signal(pid, signal.SIGTERM)
            send_signal(pid, signal.SIGCONT)
        asked.update(leftovers)
        command.told_to_stop.update(leftovers)
        return not leftovers

    loop.run_until(ended, _GRACE_SECONDS)
