"""One run, from building its fabric to the end of its last process."""

import errno
import os
import re
import resource
import signal
from collections.abc import Sequence
from typing import NamedTuple

from ..device import Profile
from ..fabric import Fabric
from . import HOST_VARIABLE, handlers  # noqa: F401  (importing them registers them)
from .command import Command, send_signal
from .environment import find_shim, program_environment, run_directory
from .explanations import Explanations, say
from .loop import Loop
from .server import Server
from .session import Kernel, Session

_GRACE_SECONDS = 1  # between SIGTERM and SIGKILL, for processes that outlive COMMAND
_NOT_FOUND, _NOT_EXECUTABLE = 127, 126


class Options(NamedTuple):
    hosts: int
    profile: Profile
    device_name: str
    sm_delay: float | None  # None for no subnet manager
    memlock: str | None
    host_state: str | None  # the path of a kernel log
    seed: int
    verbose: bool


def _build_fabric(options: Options) -> Fabric:
    if not re.fullmatch(r"\w[\w.-]{0,62}", options.device_name, re.ASCII):
        raise ValueError(f"a device name is 1 to 63 letters, digits, '_', '.' or '-', not {options.device_name!r}")
    memory = None
    if options.host_state is not None:
        from ..host.pages import MemoryState

        memory = MemoryState.from_log(options.host_state)
    fabric = Fabric(seed=options.seed, sm=options.sm_delay == 0, live=True)
    for _ in range(options.hosts):
        fabric.add_host(
            profile=options.profile, device_name=options.device_name, memory=memory, memlock=options.memlock
        )
    if options.sm_delay:
        fabric.sm.start(after=options.sm_delay)
    return fabric


def supervise(argv: Sequence[str], options: Options) -> int:
    """Returns COMMAND's exit code, which is negative for a signal. The caller's signals stay blocked."""
    shim = find_shim()
    fabric = _build_fabric(options)
    explanations = Explanations(streaming=options.verbose)
    fabric.on_explanation = explanations.add
    kernel = Kernel(fabric, explanations)
    kernel.host(os.environ.get(HOST_VARIABLE, ""))

    command = Command()
    loop = Loop(fabric.scheduler)
    loop.watch(command.signal_fd, command.handle_signals)
    with run_directory() as directory:
        socket_path = os.path.join(directory, "socket")
        Server(loop, socket_path, lambda pid: Session(kernel, pid))
        environment = program_environment(shim, directory, socket_path)
        try:
            command.start(argv, environment)
        except OSError as error:
            say(f"cannot run {argv[0]}: {error.strerror}")
            return _NOT_FOUND if error.errno == errno.ENOENT else _NOT_EXECUTABLE
        try:
            _raise_descriptor_limit()
            loop.run_until(lambda: command.exit_code is not None)
            if command.exit_code:
                explanations.print_latest()
            _let_leftovers_end(command, loop, fabric)
        finally:
            command.kill_leftovers()
    assert command.exit_code is not None
    return command.exit_code


def _raise_descriptor_limit() -> None:
    """The supervisor holds a few for each process, context and channel. COMMAND keeps the limit that it was given."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _let_leftovers_end(command: Command, loop: Loop, fabric: Fabric) -> None:
    """Their devices work on while they clean up."""
    grace = fabric.call_later(_GRACE_SECONDS, lambda: None)
    asked: set[int] = set()

    def ended() -> bool:
        leftovers = command.leftovers()
        for pid in leftovers - asked:
            send_signal(pid, signal.SIGTERM)
            send_signal(pid, signal.SIGCONT)
        asked.update(leftovers)
        return not leftovers or grace.callback is None

    loop.run_until(ended)
