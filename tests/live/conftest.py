import functools
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).with_name("programs")


@pytest.fixture(autouse=True)
def _hca_emu_on_path(monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}{os.pathsep}/usr/sbin")
    monkeypatch.delenv("HCA_EMU_HOST", raising=False)
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # or each run compiles the whole package


@pytest.fixture
def start():
    """Start `hca-emu run OPTIONS -- COMMAND` in a session of its own, which the test's end clears."""
    started = []

    def start(*command, options=(), silence="no-device-opened", **popen):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        argv = ["hca-emu", "run", "--silence", silence, *options, "--", *command]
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


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    """Compile programs/NAME.c with the rig, and return the program."""

    @functools.cache
    def build(name, *flags):
        program = tmp_path_factory.mktemp(name) / name
        sources = [PROGRAMS / f"{name}.c", PROGRAMS / "rig.c"]
        libraries = ["-Wl,--as-needed", "-lrdmacm", "-libumad", "-libverbs"]
        subprocess.run(["cc", "-D_GNU_SOURCE", "-pthread", *flags, "-o", program, *sources, *libraries], check=True)
        return program

    return build


@pytest.fixture(scope="session")
def flawed(build):
    return str(build("flawed", "-g"))


@pytest.fixture
def hca_emu(tmp_path):
    """Run another of hca-emu's commands, in the test's own directory."""

    def hca_emu(*words, status):
        result = subprocess.run(["hca-emu", *map(str, words)], capture_output=True, text=True, cwd=tmp_path)
        assert result.returncode == status, result.stdout + result.stderr
        return result

    return hca_emu
