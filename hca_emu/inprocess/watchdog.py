"""Notices a task that waits in real time, which stops every other task and the clock."""

import contextlib
import ctypes
import os
import sys
import traceback
from types import FrameType
from typing import TYPE_CHECKING

from ..errors import Cancelled, NeedsLiveFabric
from ..sim.baton import LOOK_SECONDS
from .program import Program

if TYPE_CHECKING:
    from .guest import Guest

_GRACE_LOOKS = 10  # for a task to unwind, before it is left behind
_DEBUGGERS = ("bdb", "pydevd", "_pydevd")
_SHOWN_FRAMES = 4


class Watchdog:
    """It samples, so that it costs nothing while tasks take turns briskly."""

    def __init__(self, guest: "Guest") -> None:
        self._guest = guest
        self._hurried = False

    def interrupted(self, error: BaseException) -> None:
        """Ctrl-C, or a test's timeout. The main flow gets it as soon as the running task lets go."""
        scheduler = self._guest.scheduler
        scheduler.interrupt(scheduler.main, error)
        self._hurried = True

    def look(self) -> None:
        guest = self._guest
        program = guest.programs.get(guest.scheduler.current)
        if program is None:
            return
        with program.ending:
            if not program.in_own_code or program.task.parked or guest.baton.holder is not program.stack:
                return
            if program.looks_since_stop is not None:
                program.looks_since_stop += 1
                if program.looks_since_stop > _GRACE_LOOKS:
                    _leave_behind(program)
            elif self._hurried and guest.scheduler.main.interrupts:
                self._stop(program, Cancelled())
            elif self._stalled_seconds(program) >= guest.fabric.patience:
                self._stop(program, self._stall(program))

    def _stalled_seconds(self, program: Program) -> float:
        waits = None if program.task.empty_polls else (self._guest.scheduler.now_ns, program.stack.turns)
        before, looks = program.stall
        progress = program.progress, waits
        looks = looks + 1 if progress == before and not _is_being_debugged(program) else 0
        program.stall = progress, looks
        return looks * LOOK_SECONDS

    def _stall(self, program: Program) -> NeedsLiveFabric:
        why = (
            f"for {self._guest.fabric.patience:g} s of real time it has got nowhere, and has kept the other tasks and "
            "the clock waiting. A spin on memory, a sleep, or a wait for a socket, a descriptor or a thread does that"
        )
        fix = "wait through verbs or the fabric's sleep, events and queues; raise fabric.patience if it is only slow"
        frames = traceback.extract_stack(_frame_of(program))
        own = frames[max(n for n, frame in enumerate(frames) if frame.filename == _PROGRAM_FILE) + 1 :]
        place = "".join(traceback.format_list(own[-_SHOWN_FRAMES:])).rstrip()
        return NeedsLiveFabric(f"go on with task {program.task.name}", why, fix, place and f"It is at:\n{place}")

    def _stop(self, program: Program, error: BaseException) -> None:
        """This reaches Python code only."""
        program.fail(error)
        program.looks_since_stop = 0
        ident = ctypes.c_ulong(program.stack.thread.ident or 0)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, ctypes.py_object(Cancelled))


_PROGRAM_FILE = Program.start.__code__.co_filename


def _leave_behind(program: Program) -> None:
    """C code cannot be stopped safely. If it spins, it now gets only the time that nobody else wants."""
    with contextlib.suppress(OSError):
        os.sched_setscheduler(program.stack.thread.native_id or -1, os.SCHED_IDLE, os.sched_param(0))
    program.give_up()


def _frame_of(program: Program) -> FrameType:
    return sys._current_frames()[program.stack.thread.ident or 0]


def _is_being_debugged(program: Program) -> bool:
    modules = (frame.f_globals.get("__name__") or "" for frame, _ in traceback.walk_stack(_frame_of(program)))
    return any(module.startswith(_DEBUGGERS) for module in modules)
