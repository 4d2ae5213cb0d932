"""A live fabric that a test drives from outside: real programs, and waits in place of sleeps."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any, Self, cast

from ..errors.internal import INTERNAL_ERROR, InternalError
from ..explore.reruns import HCA_EMU
from ..faults import UnfiredFault
from ..runner import HOST_VARIABLE, SOCKET_VARIABLE
from ..runner.client import Client, RunEnded
from ..runner.netns import entering
from .programs import Function, LiveProgram

# The run lasts until this one's input ends, so it ends with the test's process, however that goes.
_HOLDER = ("sh", "-c", r"env -0 && printf '\0' && exec cat")
_OUR_FAULTS = (INTERNAL_ERROR, -signal.SIGSEGV, -signal.SIGBUS, -signal.SIGABRT)  # as the run's status


def _option_words(name: str, value: object) -> list[str]:
    option = "--" + name.replace("_", "-")
    if isinstance(value, Mapping):
        value = [f"{key}={each}" for key, each in value.items()]
    if isinstance(value, bool) or value is None:
        return [option] if value else []
    return [f"{option}={each}" for each in (value if isinstance(value, list | tuple) else [value])]


class LiveFault:
    """A fault on a `LiveFabric`. Leaving its `with` block releases it."""

    def __init__(self, fabric: "LiveFabric", number: int) -> None:
        self._fabric, self._number = fabric, number

    @property
    def fired(self) -> int:
        """How often it has fired so far."""
        return int(self._fabric.client.ask("faults")[self._number - 1]["fired"])

    def wait(self, count: int = 1, *, timeout: float | None = None) -> None:
        """Wait until it has fired `count` times or, for a hold, has caught that many packets.

        Raises:
            TimeoutError: It did not happen in time. The message says how things stand.
        """
        self._fabric.wait("fault", timeout, number=self._number, count=count)

    def release(self, count: int | None = None) -> None:
        """End it. With a `count`, a hold lets that many packets go, and goes on holding."""
        self._fabric.client.change("remove_fault", number=self._number, count=count)

    def discard(self) -> None:
        """Drop the packets that a hold has now."""
        self._fabric.client.change("remove_fault", number=self._number, discard=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.release()


class LiveFabric:
    """A fabric for real programs, as the `live_fabric` fixture gives it.

    Leaving its `with` block ends the programs, and fails if a fault never fired or a program failed unnoticed.

    Args:
        patience: The default timeout of each wait, in seconds.
        **options: The options of `hca-emu run`, as in `hosts=3` or `sm="none"`.

    Raises:
        ValueError: `hca-emu run` refused the options.
    """

    def __init__(self, *, patience: float = 30, **options: object) -> None:
        self.patience = patience
        self.programs: list[LiveProgram] = []
        self._failure: InternalError | None = None
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        words = [word for name, value in options.items() for word in _option_words(name, value)]
        self._run = subprocess.Popen(
            [*HCA_EMU, "run", "--verbose", *words, "--", *_HOLDER],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            start_new_session=True,
        )
        self._variables = self._read_variables(cast(IO[bytes], self._run.stdout))
        self.client = Client(self._variables[SOCKET_VARIABLE], self._await_end)
        self.launcher = entering(self._run.pid)  # words to put before a command, for a private network

    def _read_variables(self, pipe: IO[bytes]) -> dict[str, str]:
        listing = b""
        while not listing.endswith(b"\0\0"):
            if not (more := os.read(pipe.fileno(), 1 << 16)):
                with self._log:
                    self._await_end()
                    raise ValueError(f"cannot start a live fabric: {self.explanations.strip()}")
            listing += more
        pairs = (os.fsdecode(entry).partition("=") for entry in listing[:-2].split(b"\0"))
        return {name: value for name, _, value in pairs if os.environ.get(name) != value and name != "PWD"}

    @property
    def explanations(self) -> str:
        """Why each refused verb and failed request so far went wrong."""
        fd = self._log.fileno()
        return os.pread(fd, os.fstat(fd).st_size, 0).decode(errors="replace")

    def environment(self, host: str | None = None) -> dict[str, str]:
        """The environment variables that put a process on this fabric, for a test that starts its own.

        Args:
            host: By default the first.

        Raises:
            ValueError: There is no such host.
        """
        hosts = [each["name"] for each in self.status()["hosts"]]
        if host is not None and host not in hosts:
            raise ValueError(f"there is no host {host!r} in this fabric, which has {', '.join(hosts[:8])}")
        return {**os.environ, **self._variables, HOST_VARIABLE: host or hosts[0]}

    # Programs

    def start(self, *argv: object, host: str | None = None, env: Mapping[str, str] = {}, **popen: Any) -> LiveProgram:
        """Start a program, and do not wait for it.

        Args:
            *argv: The program and its arguments, each passed through `str`.
            host: By default the first.
            env: More environment variables.
            **popen: Keywords of `subprocess.Popen`.
        """
        program = LiveProgram(self, [str(word) for word in argv], {**self.environment(host), **env}, **popen)
        self.programs.append(program)
        return program

    def run(self, *argv: object, host: str | None = None, **keywords: Any) -> str:
        """Start a program as `start` does, and wait for it to succeed.

        Returns:
            Its output.

        Raises:
            ProgramError: It failed, or did not end within `patience`.
        """
        return self.start(*argv, host=host, **keywords).finish()

    def spawn(self, function: Callable[..., Any], *args: object, host: str | None = None) -> Function:
        """Call a function, or run a coroutine function, in a new Python process.

        Args:
            function: It is pickled, as are its arguments and its result.
            *args: Its arguments.
            host: By default the first.
        """
        import cloudpickle

        # pytest's test modules often cannot be imported by name.
        module = sys.modules.get(getattr(function, "__module__", ""))
        with contextlib.ExitStack() as undo:
            if module is not None and module.__name__ not in sys.stdlib_module_names:
                cloudpickle.register_pickle_by_value(module)
                undo.callback(cloudpickle.unregister_pickle_by_value, module)
            job = pickle.dumps(sys.path) + cloudpickle.dumps((function, args))
        program = Function(self, getattr(function, "__name__", "function"), job, self.environment(host))
        self.programs.append(program)
        return program

    # The fabric

    def status(self) -> dict[str, Any]:
        """The fabric's state, as `hca-emu ctl status --json` gives it."""
        return dict(self.client.ask("status"))

    def link(self, host: str, *, up: bool) -> None:
        """Take a host's link down or up, and wait until the subnet manager has caught up."""
        self.client.change("link", name=host, up=up)

    def sm(self, *, running: bool) -> None:
        """Start or stop the subnet manager."""
        self.client.change("sm", action="start" if running else "stop")

    @contextlib.contextmanager
    def hold_sm(self, *hosts: str) -> Iterator[None]:
        """Within the block there is no subnet manager, and the ports of these hosts, or of all, wait in INIT."""
        self.sm(running=False)
        for host in hosts or [each["name"] for each in self.status()["hosts"]]:
            self.link(host, up=False)
            self.link(host, up=True)
        yield
        self.sm(running=True)

    def fault(self, text: str) -> LiveFault:
        """Add a fault, written as `hca-emu run --fault` takes it."""
        return LiveFault(self, self.client.change("add_fault", text=text))

    def hold_mad(self, mad: str, **match: object) -> LiveFault:
        """Hold back MADs until the fault is released, or its `with` block ends.

        Args:
            mad: Such as "cm.REP" or "sa.PathRecord".
            **match: A fault's other keywords, such as `src="node0"`.
        """
        return self.fault(" ".join([f"hold mad={mad}", *(f"{key}={value}" for key, value in match.items())]))

    # Waiting

    def wait(self, condition: str, timeout: float | None, **arguments: object) -> Any:
        """Wait for a condition of `hca-emu ctl wait`. The other `wait_` methods are made of this.

        Raises:
            TimeoutError: It did not happen in time.
            ProgramError: A program failed meanwhile.
        """
        __tracebackhide__ = True
        while True:
            pids = [program.process.pid for program in self.programs if program.running]
            self._check_programs()
            with contextlib.suppress(ProcessLookupError):
                return self.client.wait(condition, self.patience if timeout is None else timeout, pids, **arguments)

    def _check_programs(self) -> None:
        __tracebackhide__ = True
        for program in self.programs:
            program.check()

    def wait_listener(
        self, port: int | None = None, *, host: str | None = None, tcp: bool = False, timeout: float | None = None
    ) -> int:
        """Wait until an rdma_cm id listens.

        Args:
            port: By default any. A TCP listener's must be given.
            host: Look for an rdma_cm id only on this host.
            tcp: Wait for a TCP socket instead.
            timeout: In seconds. By default `patience`.

        Returns:
            Its port.

        Raises:
            TimeoutError: It did not happen in time. The message says how things stand.
        """
        return int(self.wait("listener", timeout, port=port, host=host, tcp=tcp))

    def wait_qp(
        self,
        state: object,
        count: int = 1,
        *,
        host: str | None = None,
        program: str | None = None,
        timeout: float | None = None,
    ) -> list[int]:
        """Wait until QPs are in a state.

        Args:
            state: A `QPState`, or a name such as "RTS".
            count: How many QPs.
            host: Count only this host. By default all.
            program: Count only processes of this name.
            timeout: In seconds. By default `patience`.

        Returns:
            Their numbers.

        Raises:
            TimeoutError: It did not happen in time. The message says how things stand.
        """
        name = getattr(state, "name", state)
        return list(self.wait("qp", timeout, state=name, count=count, host=host, program=program))

    def wait_call(
        self,
        verb: str,
        count: int = 1,
        *,
        host: str | None = None,
        program: str | None = None,
        timeout: float | None = None,
    ) -> None:
        """Wait until a verb has been called.

        Args:
            verb: Such as "post_recv".
            count: How often, since the fabric began.
            host: Count only this host. By default all.
            program: Count only processes of this name.
            timeout: In seconds. By default `patience`.

        Raises:
            TimeoutError: It did not happen in time. The message says how things stand.
        """
        self.wait("call", timeout, name=verb, count=count, host=host, program=program)

    def wait_port(self, state: object = "ACTIVE", *, host: str | None = None, timeout: float | None = None) -> None:
        """Wait until the port of `host`, or of every host, is in a state.

        Raises:
            TimeoutError: It did not happen in time. The message says how things stand.
        """
        self.wait("port", timeout, state=getattr(state, "name", state), host=host)

    # Ending

    def _await_end(self) -> None:
        """Raises InternalError if hca-emu itself failed."""
        __tracebackhide__ = True
        if self._run.returncode is None:
            self._run.communicate()
            if (status := self._run.returncode) in _OUR_FAULTS:
                self._failure = InternalError(f"hca-emu itself failed, with status {status}:\n{self.explanations}")
        if self._failure:
            raise self._failure from None

    def check_supervisor(self) -> None:
        """Fail if hca-emu itself has.

        Raises:
            InternalError: It has the traceback.
        """
        __tracebackhide__ = True
        with contextlib.suppress(RunEnded):
            self.client.ask("is_busy")

    def check(self) -> None:
        """Make the checks that leaving the `with` block makes.

        Raises:
            ProgramError: A program failed unnoticed.
            UnfiredFault: A fault that is not optional never fired.
        """
        __tracebackhide__ = True
        self._check_programs()
        if complaints := self.client.ask("complaints"):
            raise UnfiredFault("\n".join(complaints))

    def report(self) -> str:
        """The fabric's explanations and each program's output, for a test that has failed."""
        parts = [self.explanations, *(f"--- {program} ---\n{program.output}" for program in self.programs)]
        return "\n".join(filter(None, parts))

    def close(self) -> None:
        """End the programs and the fabric, without checks.

        Raises:
            InternalError: hca-emu itself failed.
        """
        if self._log.closed:
            return
        for program in reversed(self.programs):
            program.close()
        with self._log:
            if not self._failure:  # or it has been raised already
                self._await_end()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *rest: object) -> None:
        __tracebackhide__ = True
        with contextlib.closing(self):
            if error_type is None:
                self.check()
