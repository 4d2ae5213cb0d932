"""COMMAND as a child process: its signals, its status, and whatever it leaves running.

COMMAND stays in the supervisor's process group, so it has the terminal just as it would have had without us.
"""

import contextlib
import os
import signal
import struct
from collections.abc import Mapping, Sequence
from typing import NoReturn

from ..uapi import libc, procfs

_PR_SET_DUMPABLE = 4
_PR_SET_CHILD_SUBREAPER = 36
_SI_KERNEL = 0x80
_SIGNALFD_SIGINFO = struct.Struct("Iii116x")

_STOPS = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
_FROM_TERMINAL = {signal.SIGINT, signal.SIGQUIT, signal.SIGWINCH, *_STOPS}
_PASSED_ON = {signal.SIGHUP, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGCONT}
_WATCHED = {signal.SIGCHLD, *_FROM_TERMINAL, *_PASSED_ON}
_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)


def _children() -> set[int]:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return set()
    return {pid for pid, parent in _parents().items() if parent == os.getpid()}


def _parents(*, zombies: bool = True) -> dict[int, int]:
    parents = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, ValueError):
            status = procfs.status_of(int(pid))
            if zombies or status.is_alive:
                parents[int(pid)] = status.parent
    return parents


class ChildProcess:
    """From its creation, signals wait on `signal_fd` for handle_signals()."""

    def __init__(self) -> None:
        self.exit_code: int | None = None  # negative for a signal
        self.exit_codes: dict[int, int] = {}  # of COMMAND and of orphans, by pid
        self.told_to_stop: set[int] = set()  # by pid as kill() takes it, so 0 is the whole group
        self._pid = 0
        self._stopped = False
        self._stop_signal = 0  # one that the run as a whole was sent
        self._inherited = _children()  # a shell that execs us leaves us its background jobs
        self._original_mask = signal.pthread_sigmask(signal.SIG_BLOCK, _WATCHED)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self.signal_fd = libc.signalfd(_WATCHED)  # unlike a Python handler, it tells who sent each
        libc.prctl(_PR_SET_CHILD_SUBREAPER, 1)

    def start(self, argv: Sequence[str], environment: Mapping[str, str]) -> None:
        self._pid = os.posix_spawnp(
            argv[0], list(argv), environment, setsigmask=self._original_mask, setsigdef=_IGNORED_BY_PYTHON
        )

    def handle_signals(self) -> None:
        for number, _, code in _SIGNALFD_SIGINFO.iter_unpack(os.read(self.signal_fd, 32 * _SIGNALFD_SIGINFO.size)):
            if number == signal.SIGCHLD:
                self._reap()
                continue
            self._stop_signal = number if number in _STOPS else 0
            if number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
                self.told_to_stop.add(0 if code == _SI_KERNEL else self._pid)
            # The terminal signals the whole group, so COMMAND has that one already.
            if self.exit_code is None and not (number in _FROM_TERMINAL and code == _SI_KERNEL):
                send_signal(self._pid, number)
        if self._stopped and self._stop_signal:
            self._stop_too()

    def _stop_too(self) -> None:
        """The shell waits for us, not COMMAND. If only COMMAND was stopped, though, its device must work on."""
        number, self._stop_signal = self._stop_signal, 0
        signal.raise_signal(number)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
        signal.pthread_sigmask(signal.SIG_BLOCK, [number])

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (change := os.waitpid(-1, os.WNOHANG | os.WUNTRACED | os.WCONTINUED))[0]:
                pid, status = change
                ended = os.WIFEXITED(status) or os.WIFSIGNALED(status)
                if ended:
                    self._inherited.discard(pid)
                    self.exit_codes[pid] = os.waitstatus_to_exitcode(status)
                if pid == self._pid and self.exit_code is None:
                    self._stopped = os.WIFSTOPPED(status)
                    self.exit_code = os.waitstatus_to_exitcode(status) if ended else None

    def leftovers(self) -> set[int]:
        """Our children. As the subreaper we adopt orphans, so ending these repeatedly ends every descendant.

        They are safe to signal: a pid is not reused until we have reaped it.
        """
        return _children() - self._inherited

    def processes(self) -> dict[int, int]:
        """Every living process of the run, with its parent."""
        parents = _parents(zombies=False)
        found: dict[int, int] = {}
        generation = {os.getpid()}
        while generation := {pid for pid, parent in parents.items() if parent in generation} - self._inherited:
            found |= {pid: parents[pid] for pid in generation}
        return found

    def kill_leftovers(self) -> None:
        while killed := [pid for pid in self.leftovers() if send_signal(pid, signal.SIGKILL)]:
            for pid in killed:
                os.waitpid(pid, 0)


def send_signal(pid: int, number: int) -> bool:
    """False for a process that has become another user's."""
    try:
        os.kill(pid, number)
    except PermissionError:
        return False
    return True


def exit_like(exit_code: int) -> NoReturn:
    """End as COMMAND did. A shell tells a Ctrl-C from an ordinary failure by that."""
    if exit_code < 0:
        libc.prctl(_PR_SET_DUMPABLE, 0)  # our core would only overwrite the one that matters
        if exit_code != -signal.SIGKILL:
            signal.signal(-exit_code, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-exit_code])
        signal.raise_signal(-exit_code)
    os._exit(exit_code if exit_code >= 0 else 128 - exit_code)
