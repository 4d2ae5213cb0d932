"""Programs on a fabric that is shared and in virtual time. They and the clock take turns, through a pair of pipes."""

import os
import subprocess

import pytest

import hca_emu as hca
from hca_emu.runner.control import ControlledKernel
from hca_emu.runner.environment import program_environment, run_directory
from hca_emu.runner.loop import Loop
from hca_emu.runner.server import Server
from hca_emu.uapi.explanations import Explanations
from hca_emu.uapi.session import Session
from hca_emu.uapi.shim import find_shim

LATENCY = 0.001
ACK_TIMEOUT = 4.096e-6 * 2**12  # the rig's


@pytest.fixture
def run_in_steps(build):
    """Run a case of stepped.c, and return the virtual seconds that the fabric took to fall idle after each step."""

    def run_in_steps(case):
        with hca.Fabric(live=True, virtual_time=True, latency=LATENCY) as fabric, run_directory() as directory:
            fabric.add_host(), fabric.add_host()
            kernel = ControlledKernel(fabric, Explanations(streaming=False))
            loop = Loop(fabric.scheduler, kernel.waits.review)
            kernel.poller, kernel.directory = loop, directory
            socket_path = os.path.join(directory, "socket")
            Server(loop, socket_path, lambda pid: Session(kernel, pid))
            environment = program_environment(find_shim(), directory, socket_path)
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
            lines, seconds = [], {}
            with subprocess.Popen([build("stepped"), case], env=environment, **pipes) as program:
                loop.watch(program.stdout.fileno(), lambda: lines.append(program.stdout.readline()))
                while True:
                    loop.run_until(lambda: lines)
                    if not (step := lines.pop().decode().strip()):
                        break
                    before = fabric.now
                    fabric.run_until_idle()
                    seconds[step] = fabric.now - before
                    program.stdin.write(b"\n")
            assert program.returncode == 0
            return seconds

    return run_in_steps


def test_buffers_of_two_processes_are_read_and_written_only_as_time_passes(run_in_steps):
    round_trip = pytest.approx(2 * LATENCY, abs=1e-6)
    assert run_in_steps("copy_between_two_processes") == {"write": round_trip, "read": round_trip}


def test_the_clock_jumps_through_a_programs_retries(run_in_steps):
    assert run_in_steps("send_to_nobody") == {"send": pytest.approx(8 * (LATENCY + ACK_TIMEOUT), abs=1e-6)}
