"""hca-emu doctor. Where it can, a test also runs the program, to see that the verdict is true."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from live.ordinary_user import NOBODY, STARTED_AS_ROOT, acting_as

from hca_emu.doctor import Severity, check_command

DEVICES = shutil.which("ibv_devices")
COUNT = "#include <infiniband/verbs.h>\nint count(void) { int n = 0; ibv_get_device_list(&n); return n; }\n"
MAIN = "int count(void); int main(void) { return count() != 1; }\n"
# Debian's archive cannot go into a shared library, so this stands for one that has a build of its own.
OWN = 'const char *words = "libibverbs: Fatal: "; int count(void) { return 0; }'
ARCHIVE = "-l:libibverbs.a -lnl-route-3 -lnl-3"


def told(*words, level=Severity.PROBLEM):
    results = [result for result in check_command([str(word) for word in words]) if result.level is level]
    assert all(result.fix for result in results if level is not Severity.OK)
    return "\n".join(result.text for result in results)


def script(contents, name="script"):
    Path(name).write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    Path(name).chmod(0o755)
    return f"./{name}"


def compiled(commands):
    Path("count.c").write_text(COUNT)
    Path("own.c").write_text(OWN)
    Path("main.c").write_text(MAIN)
    subprocess.run(commands, shell=True, check=True, capture_output=True)
    return "./a.out"


def test_a_sound_machine_and_program_pass(hca_emu):
    report = hca_emu("doctor", "ibv_devinfo", "-v", status=0).stdout
    assert re.search(r"^ok +a program in a trial run opened a device$.*ibv_devinfo would start", report, re.M | re.S)


@pytest.mark.parametrize(
    ("limit", "fix"), [(f"--as={8 << 30}", "ulimit -v"), ("--fsize=1000000", "ulimit -f"), ("--nofile=12", "nofile")]
)
def test_a_limit_that_stops_runs_is_named(hca_emu, limit, fix):
    assert re.search(f"^problem .*\n +Fix: .*{fix}", hca_emu("doctor", under=["prlimit", limit], status=1).stdout, re.M)
    assert subprocess.run(["prlimit", limit, "hca-emu", "run", "ibv_devinfo"], capture_output=True).returncode


@pytest.mark.parametrize(
    ("rules", "status", "verdict"),
    [
        (["kill-copies", "refuse-namespaces"], 0, r"note +process_vm_writev is forbidden.*note +cannot make a private"),
        (["refuse-memory-file"], 1, r"problem +/proc/self/mem cannot be written"),
        (["refuse-memory-file", "refuse-copies"], 1, r"problem +processes cannot reach each other's memory"),
    ],
)
def test_what_a_sandbox_forbids_is_found_by_trying(hca_emu, sandbox, rules, status, verdict):
    under = [word for rule in rules for word in (sandbox, rule)]
    assert re.search(verdict, hca_emu("doctor", under=under, status=status).stdout, re.DOTALL)


@pytest.mark.parametrize(
    ("commands", "problem"),
    [
        ("cc main.c count.c -libverbs", ""),
        (f"cc -s main.c count.c {ARCHIVE}", "./a.out has its own copy of libibverbs"),
        (f"cc -static main.c count.c {ARCHIVE}", "./a.out is statically linked"),
        ("cc -shared -fPIC -o libown.so count.c -libverbs && cc main.c -L. -lown", "needs libown.so, which was not"),
        ("cc -shared -fPIC -o libown.so own.c && cc main.c $PWD/libown.so", "libown.so, which has its own copy"),
    ],
)
def test_linking(start, commands, problem):
    program = compiled(commands)
    assert (problem in told(program), bool(told(program))) == (True, bool(problem))
    assert bool(start(program).wait()) == bool(problem)


def test_a_static_pie_is_static_and_the_loader_is_not():
    assert "statically linked" in told(compiled("echo 'int main() {}' | cc -static-pie -x c -"))
    assert told(re.search(r"/\S*/ld-\S+", subprocess.check_output(["ldd", DEVICES], text=True))[0]) == ""


def test_another_architecture_another_loader_and_damage():
    image = Path(DEVICES).read_bytes()
    assert "is for 64-bit IBM S/390" in told(script(image[:18] + b"\x16\0" + image[20:]))
    assert "needs the loader" in told(script(image.replace(b"/ld-", b"/xx-")))
    for length in (4, 40, 200, 2000):
        assert "damaged" in told(script(image[:length]))
    assert "damaged" in told(script(image[:32] + b"\xff" * 8 + image[40:]))


@pytest.mark.skipif(not STARTED_AS_ROOT, reason="only root can give a file privileges")
@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (f"chown {NOBODY - 1} copy && chmod u+s copy", "is setuid"),
        (f"chgrp {NOBODY - 1} copy && chmod g+s copy", "is setgid"),
        ("setcap cap_net_bind_service=ep copy", "has file capabilities"),
    ],
)
def test_privileges(start, user, change, problem):
    if not user or os.statvfs(".").f_flag & os.ST_NOSUID:
        pytest.skip("no program would gain any")
    shutil.copy(DEVICES, "copy")
    assert told("./copy") == ""
    with acting_as(0):
        subprocess.run(change, shell=True, check=True, env={"PATH": "/usr/sbin:/usr/bin"})
    assert problem in told("./copy")
    assert "hca0" not in start("./copy").communicate()[0]


@pytest.mark.parametrize(
    ("contents", "problem"),
    [
        ("#!/bin/sh -e\nibv_devices", ""),
        ("#! /usr/bin/env -S bash -e\nibv_devices", ""),
        ("#!/usr/bin/env -S -i sh\nibv_devices", "`env -i` clears"),
        ("#!/usr/bin/env no-such-shell\nibv_devices", "no-such-shell was not found"),
        ("#!/bin/sh\r\nibv_devices\r\n", "Windows line ends"),
        ("\ufeff#!/bin/sh\nibv_devices", "byte order mark"),
        ("ibv_devices", "neither an ELF program nor a script"),
        ("", "neither an ELF program nor a script"),
        ("#!./script\n", "in a circle"),
    ],
)
def test_scripts(run, start, contents, problem):
    assert (problem in told(script(contents)), bool(told("./script"))) == (True, bool(problem))
    assert ("hca0" not in start("./script").communicate()[0]) == bool(problem)


@pytest.mark.parametrize(
    ("command", "problem"),
    [
        ("timeout -s KILL 5 env A=1 nice -n 3 ibv_devices -i", ""),
        ("env -i LD_PRELOAD=$LD_PRELOAD HCA_EMU_SOCKET=x ibv_devices", ""),
        ("sudo -E ibv_devices", "sudo drops LD_PRELOAD"),
        ("timeout 5 env -i ibv_devices", "`env -i` clears"),
        ("env -u LD_PRELOAD ibv_devices", "LD_PRELOAD is unset"),
        ("nohup no-such-program", "no-such-program was not found"),
        ("/tmp", "is a directory"),
        ("/etc/passwd", "is not executable"),
    ],
)
def test_commands(command, problem):
    assert (problem in told(*command.split()), bool(told(*command.split()))) == (True, bool(problem))


def test_the_lines_of_a_shell_script_that_leave_the_run_are_noted():
    lines = [
        "#!/bin/bash",
        "# sudo is not needed",
        "echo 'sudo make' \"env -i\" sudo",
        "if true; then sudo ./server; fi",
    ]
    lines += [
        'export LD_PRELOAD="mine.so:$LD_PRELOAD"',
        "LD_PRELOAD=mine.so ./client",
        "x=$(timeout 5 env -i ./client)",
    ]
    assert re.findall(r"line (\d+)", told(script("\n".join(lines)), level=Severity.NOTE)) == ["4", "6", "7"]
    assert "line 1 of the command, ssh" in told("sh", "-ec", "./server & ssh node1 ./client", level=Severity.NOTE)
