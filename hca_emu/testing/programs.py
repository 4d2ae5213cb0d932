"""The processes that a LiveFabric starts."""

import contextlib
import os
import pickle
import select
import shlex
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from typing import IO, TYPE_CHECKING, Any

from ..runner import HOST_VARIABLE
from ..uapi import libc

if TYPE_CHECKING:
    from .live import LiveFabric

_GRACE_SECONDS = 1
_CALLER = os.path.join(os.path.dirname(__file__), "call_function.py")


class ProgramError(AssertionError):
    """A program failed, or did not end."""


def _contents(file: IO[bytes]) -> bytes:
    return os.pread(file.fileno(), os.fstat(file.fileno()).st_size, 0)


class LiveProgram:
    """A process that `LiveFabric.start` has started.

    It leads a process group, and is not reaped until `close`, so a signal to that group cannot reach a process that
    has reused the number.

    Attributes:
        process: Its `subprocess.Popen`.
    """

    def __init__(self, fabric: "LiveFabric", argv: Sequence[str], env: Mapping[str, str], **popen: Any) -> None:
        self._name = f"`{shlex.join(argv)}` on {env[HOST_VARIABLE]}"
        self._fabric = fabric
        self._noticed = False  # the test has asked how it ended
        self._last_output = ""
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        streams = {"stdin": subprocess.DEVNULL, "stdout": self._log, "stderr": self._log}
        self.process = subprocess.Popen([*fabric.launcher, *argv], env=env, process_group=0, **{**streams, **popen})

    def __str__(self) -> str:
        return self._name

    @property
    def output(self) -> str:
        """Its standard output and error so far."""
        return self._last_output if self._log.closed else _contents(self._log).decode(errors="replace")

    @property
    def running(self) -> bool:
        """Whether it has yet to end."""
        return self._status(0) is None

    def _status(self, timeout: float) -> int | None:
        if self.process.returncode is not None:
            return self.process.returncode
        with open(libc.pidfd_open(self.process.pid)) as ended:
            select.select([ended], [], [], timeout)
        ending = os.waitid(os.P_PID, self.process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return ending and ending.si_status * (1 if ending.si_code == os.CLD_EXITED else -1)

    def wait(self, timeout: float | None = None) -> int:
        """Wait for it to end. Whatever its status, that no longer fails the fabric's check.

        Args:
            timeout: In seconds. By default the fabric's `patience`.

        Returns:
            Its exit status, which is negative for a signal.

        Raises:
            ProgramError: It is still running.
        """
        __tracebackhide__ = True
        self._noticed, seconds = True, self._fabric.patience if timeout is None else timeout
        if (status := self._status(seconds)) != 0:
            self._fabric.check_supervisor()  # If hca-emu has failed, that is not the program's failure.
        if status is None:
            raise ProgramError(f"{self} is still running after {seconds:g} s:\n{self.output}")
        return status

    def finish(self, timeout: float | None = None) -> str:
        """Wait for it to succeed.

        Args:
            timeout: In seconds. By default the fabric's `patience`.

        Returns:
            Its output.

        Raises:
            ProgramError: It failed, or is still running.
        """
        __tracebackhide__ = True
        if status := self.wait(timeout):
            raise ProgramError(f"{self} ended with status {status}:\n{self.output}")
        return self.output

    def check(self) -> None:
        """Fail if it has failed and the test has not asked how it ended.

        Raises:
            ProgramError: It has the status and the output.
        """
        __tracebackhide__ = True
        if not self._noticed and self._status(0):
            self.finish()

    def send_signal(self, number: int) -> None:
        """Signal it and its children. However it then ends is no failure."""
        self._noticed = True
        if self.process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, number)

    def close(self) -> None:
        """End it and its children, with SIGTERM and, a second later, SIGKILL."""
        self.send_signal(signal.SIGTERM)
        self.send_signal(signal.SIGCONT)
        self._status(_GRACE_SECONDS)
        self.send_signal(signal.SIGKILL)
        with self.process, self._log:
            self._last_output = self.output


class Function(LiveProgram):
    """A Python function that `LiveFabric.spawn` runs in a process of its own."""

    def __init__(self, fabric: "LiveFabric", name: str, job: bytes, env: Mapping[str, str]) -> None:
        self._outcome = tempfile.TemporaryFile()  # noqa: SIM115
        with tempfile.TemporaryFile() as stdin:
            os.pwrite(stdin.fileno(), job, 0)
            argv = [sys.executable, "-P", "-u", _CALLER, str(self._outcome.fileno())]
            super().__init__(fabric, argv, env, stdin=stdin, pass_fds=[self._outcome.fileno()])
        self._name = f"{name}() on {env[HOST_VARIABLE]}"

    def result(self, timeout: float | None = None) -> Any:
        """Wait for the function to return.

        Args:
            timeout: In seconds. By default the fabric's `patience`.

        Returns:
            What it returned.

        Raises:
            ProgramError: It raised, in which case the message has the traceback, or it is still running.
        """
        __tracebackhide__ = True
        self.finish(timeout)
        return pickle.loads(_contents(self._outcome))

    def close(self) -> None:
        """End the process, and discard its result."""
        super().close()
        self._outcome.close()
