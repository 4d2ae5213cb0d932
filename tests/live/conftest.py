import compileall
import contextlib
import functools
import os
import signal
import subprocess
import sys
import tempfile
import types
import warnings
from pathlib import Path

import pytest
from live.ordinary_user import CHECKOUT, NOBODY, STARTED_AS_ROOT, acting_as, checkout_within_reach, prepare

PROGRAMS = Path(__file__).with_name("programs")
RECEIVED_WORDS = "/sys/class/infiniband/hca0/ports/1/counters/port_rcv_data"


@pytest.fixture(scope="session", autouse=True)
def _on_one_core(request):
    """With --one-core, each of xdist's workers keeps its programs on a core of its own."""
    cores = sorted(os.sched_getaffinity(0))
    if request.config.getoption("--one-core"):
        worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
        os.sched_setaffinity(0, {cores[worker % len(cores)]})
    yield
    os.sched_setaffinity(0, cores)


@pytest.fixture(scope="session")
def user():
    """Who runs these tests. Programs must work without privileges, so root hands over to nobody."""
    if not STARTED_AS_ROOT:
        return os.getuid()
    try:
        prepare()
    except OSError as error:
        warnings.warn(f"running programs as root, since nobody else can reach {CHECKOUT} ({error})", stacklevel=1)
        return 0
    compileall.compile_dir(CHECKOUT / "hca_emu", quiet=1)  # which nobody could not save
    return NOBODY


@pytest.fixture(scope="session")
def tmp_path_factory(user):
    """In place of pytest's, whose directories only root could enter."""

    def mktemp(name):
        path = Path(tempfile.mkdtemp(prefix=name, dir=base))
        path.chmod(0o755)
        os.chown(path, user, -1)
        return path

    with tempfile.TemporaryDirectory(prefix="live-", dir="/tmp") as base:
        os.chown(base, user, -1)
        os.chmod(base, 0o755)
        yield types.SimpleNamespace(mktemp=mktemp)


@pytest.fixture
def tmp_path(tmp_path_factory):
    return tmp_path_factory.mktemp("test")


@pytest.fixture(autouse=True)
def _as_the_user(user, tmp_path_factory):
    with contextlib.ExitStack() as undo:
        home = tmp_path_factory.mktemp("home")
        undo.enter_context(contextlib.chdir(home))
        if user != os.getuid():
            undo.enter_context(checkout_within_reach())
            undo.enter_context(acting_as(user))
            patch = undo.enter_context(pytest.MonkeyPatch.context())
            patch.setenv("HOME", str(home))
            patch.setenv("TMPDIR", "/tmp")
            patch.setattr(tempfile, "tempdir", None)
            for name in ("USER", "LOGNAME"):
                patch.delenv(name, raising=False)
        yield


@pytest.fixture(autouse=True)
def _hca_emu_on_path(_as_the_user, monkeypatch):
    usable = [directory for directory in [*os.get_exec_path(), "/usr/sbin"] if os.access(directory, os.X_OK)]
    monkeypatch.setenv("PATH", os.pathsep.join([str(Path(sys.executable).parent), *usable]))
    monkeypatch.delenv("HCA_EMU_HOST", raising=False)
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # or each run compiles the whole package


@pytest.fixture
def start(request):
    """Start `UNDER hca-emu run OPTIONS -- COMMAND` in a session of its own, which the test's end clears.

    The hca_strict marker adds --strict, and silences only what it names.
    """
    started = []
    strictness = request.node.get_closest_marker("hca_strict")
    strict = ["--strict"] if strictness else []
    silenced = strictness.kwargs.get("silence", "") if strictness else "no-device-opened"

    def start(*command, options=(), under=(), silence=silenced, **popen):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        argv = [*under, "hca-emu", "run", "--silence", silence, *strict, *options, "--", *command]
        started.append(subprocess.Popen(argv, text=True, start_new_session=True, **pipes | popen))
        return started[-1]

    yield start
    for process in started:
        with process:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture
def run(start):
    def run(*command, status=0, **keywords):
        process = start(*command, **keywords)
        stdout, stderr = process.communicate()
        assert process.returncode == status, stdout + stderr
        return subprocess.CompletedProcess(command, status, stdout, stderr)

    return run


@pytest.fixture
def between(run):
    """Returns the client's output, and how many bytes the server's port received. Both programs must succeed."""

    def between(server, client, ready="listener", **keywords):
        script = f"""set -e
            {server} >&2 &
            hca-emu ctl wait {ready} >&2
            env HCA_EMU_HOST=node1 {client}
            wait $!
            cat {RECEIVED_WORDS}"""
        *lines, words = run("sh", "-c", script, **keywords).stdout.splitlines()
        return "\n".join(lines), 4 * int(words)

    return between


@pytest.fixture
def perftest_on_rdma_cm(between):
    """perftest connects twice, the second time without waiting for its server to listen. So that request is held."""

    def perftest_on_rdma_cm(command, options=()):
        request = "cm.SIDR_REQ" if "-c UD" in command else "cm.REQ after=1"
        server = f"{command} -R -F -n 20"
        release = "(hca-emu ctl wait call rdma_listen --count 2; hca-emu ctl fault release 1)"
        options = ["--fault", f"hold mad={request} optional", *options]
        return between(f"{release} >&2 & {server}", f"{server} 127.0.10.1", options=options)

    return perftest_on_rdma_cm


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    """Compile programs/NAME.c with the rig, and return the program."""

    @functools.cache
    def build(name, *flags):
        program = tmp_path_factory.mktemp(name) / name
        sources = [PROGRAMS / f"{name}.c", PROGRAMS / "rig.c", PROGRAMS / "load.c"]
        libraries = ["-Wl,--as-needed", "-lrdmacm", "-libumad", "-libverbs"]
        subprocess.run(["cc", "-D_GNU_SOURCE", "-pthread", *flags, "-o", program, *sources, *libraries], check=True)
        return program

    return build


@pytest.fixture(scope="session")
def flawed(build):
    return str(build("flawed", "-g"))


@pytest.fixture(scope="session")
def sandbox(tmp_path_factory):
    program = tmp_path_factory.mktemp("sandbox") / "sandbox"
    subprocess.run(["cc", "-o", program, PROGRAMS / "sandbox.c"], check=True)
    return program


@pytest.fixture
def hca_emu(tmp_path):
    """Run another of hca-emu's commands, in the test's own directory."""

    def hca_emu(*words, status, under=()):
        argv = [*under, "hca-emu", *map(str, words)]
        result = subprocess.run(argv, capture_output=True, text=True, cwd=tmp_path)
        assert result.returncode == status, result.stdout + result.stderr
        return result

    return hca_emu
