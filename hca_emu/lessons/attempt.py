"""One learner's way through one lesson."""

import ast
import contextlib
import io
import traceback
from collections.abc import Callable
from typing import Any, Self

import click

import hca_emu

from ..errors import Deadlock, Refusal, Timeout
from ..fabric import Fabric
from ..trace import events
from . import view
from .lesson import Lesson, Scene, Step

COMMANDS = {
    "step": "let the fabric run to its next packet or change of state",
    "run": "let it run until nothing is left to do",
    "show": "the task, the ports and the QPs",
    "hint": "a nudge",
    "answer": "one way to do it",
    "undo": "take back the last thing that you did",
    "restart": "begin the lesson again",
    "help": "this list",
    "quit": "leave",
}
_MOST_EVENTS_SHOWN = 40


def _command_in(statement: ast.stmt) -> str | None:
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Name):
        word = statement.value.id.lower()
        return word if word in COMMANDS else None
    return None


def _error_text(error: BaseException) -> str:
    """Ours already say what, why and the fix."""
    if isinstance(error, Refusal | Deadlock | Timeout):
        return str(error)
    return "".join(traceback.format_exception_only(error)).rstrip()


class Attempt:
    """One learner's run of a lesson, on a fabric of its own. Use it as a context manager.

    It takes statements one at a time, and prints what comes of each. With `hints=False`, it gives no hints or answers.

    Attributes:
        steps_done: How many steps are done.
        has_quit: Whether the learner has asked to leave.
        variables: The namespace in which the statements run.
    """

    def __init__(self, lesson: Lesson, *, hints: bool = True) -> None:
        self.lesson = lesson
        self.has_quit = False
        self._hints = hints
        self._history: list[ast.stmt] = []
        self._begin()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._fabric.close()

    def _begin(self) -> None:
        self.steps_done = 0
        self._fabric = fabric = Fabric()
        fabric.send_packets_singly()
        self._scene = Scene(fabric=fabric)
        self.lesson.set_up(self._scene)
        self.variables: dict[str, Any] = {"hca": hca_emu, **vars(self._scene)}
        self._unshown: list[str] = []
        self._board: dict[str, str] = {}
        fabric.trace.subscribe(self._note)

    def _note(self, event: events.TraceEvent) -> None:
        if line := view.event_line(event):
            self._unshown.append(line)

    @property
    def step(self) -> Step | None:
        """The step to do next, or None when all are done."""
        return None if self.steps_done == len(self.lesson.steps) else self.lesson.steps[self.steps_done]

    def introduce(self) -> None:
        """Print the title, the introduction, the ports and QPs, and the first task."""
        click.secho(self.lesson.title, bold=True)
        click.echo(f"\n{view.prose(self.lesson.introduction)}\n")
        click.echo(view.prose(f"You have {', '.join(self.variables)}. Type Python, or `help` for the commands.\n"))
        self._show()

    def perform(self, statement: ast.stmt) -> str | None:
        """Run one statement or command, and check the steps. If it raised an error, return that error's message."""
        command = _command_in(statement)
        if command and command not in ("step", "run"):
            getattr(self, f"_{command}")()
            return None
        self._history.append(statement)
        mistake = self._attempt(getattr(self, f"_{command}") if command else lambda: self._execute(statement))
        if self._fabric.engine.closed:
            self._history.pop()
            self._replay()
            mistake = "That closed the lesson's fabric, so it was taken back."
        self._report()
        if mistake:
            click.secho(mistake, fg="red")
        self._check_steps()
        return mistake

    def _attempt(self, action: Callable[[], None]) -> str | None:
        try:
            action()
        except SystemExit:
            self.has_quit = True
        except (Exception, KeyboardInterrupt) as error:
            return _error_text(error)
        return None

    def _execute(self, statement: ast.stmt) -> None:
        if not isinstance(statement, ast.Expr):
            exec(compile(ast.Module([statement], []), "your input", "exec"), self.variables)
            return
        value = eval(compile(ast.Expression(statement.value), "your input", "eval"), self.variables)
        if value is not None:
            self.variables["_"] = value
            self._report(with_board=False)
            click.echo(repr(value))
            completions = value if isinstance(value, list) else [value]
            for failed in (wc for wc in completions if isinstance(wc, hca_emu.WorkCompletion) and not wc.ok):
                click.secho(failed.explain(), fg="red")

    def _report(self, with_board: bool = True) -> None:
        self._fabric.trace.flush()
        if (surplus := len(self._unshown) - _MOST_EVENTS_SHOWN) > 0:
            self._unshown[_MOST_EVENTS_SHOWN // 2 : -_MOST_EVENTS_SHOWN // 2] = [f"  ... {surplus} more events ..."]
        for line in self._unshown:
            click.echo(line)
        self._unshown.clear()
        if with_board:
            before, self._board = self._board, view.board(self._fabric)
            for host, panel in self._board.items():
                if panel != before.get(host):
                    click.echo(panel)

    def _is_done(self, step: Step) -> bool:
        try:
            return bool(step.done(self._scene))
        except hca_emu.ClosedError:  # the learner closed something that the step needs
            return False

    def _check_steps(self) -> None:
        before = self.steps_done
        while self.step and self._is_done(step := self.step):
            self.steps_done += 1
            click.secho(f"\n✓ Step {self.steps_done} is done.", fg="green", bold=True)
            notes = {"": step.remark, "The specification: ": step.specification, "One vendor: ": step.vendor}
            for label, text in notes.items():
                if text:
                    click.echo(view.prose(text, label, "blue"))
        if self.steps_done > before:
            self._set_task()

    def _set_task(self) -> None:
        if self.step:
            label = f"Step {self.steps_done + 1} of {len(self.lesson.steps)}. "
            click.echo(f"\n{view.prose(self.step.task, label)}\n")
        else:
            click.secho(f"\nThat completes “{self.lesson.title}”.", fg="green", bold=True)

    def _replay(self) -> None:
        """The simulation is deterministic, so going back is doing less from the start."""
        history, self._history = self._history, []
        self._fabric.close()
        self._begin()
        with contextlib.redirect_stdout(io.StringIO()):
            for statement in history:
                self.perform(statement)

    # Commands

    def _step(self) -> None:
        while not self._unshown:
            if not self._fabric.step():
                click.echo("Nothing is on its way.")
                return
            self._fabric.trace.flush()

    def _run(self) -> None:
        self._fabric.run_until_idle()

    def _show(self) -> None:
        self._board = {}
        self._report()
        self._set_task()

    def _offer(self, help_text: str) -> None:
        click.echo(view.prose(help_text or "This step has none.") if self._hints else "Hints are turned off.")

    def _hint(self) -> None:
        self._offer(self.step.hint if self.step else "")

    def _answer(self) -> None:
        lines = self.step.answer.strip().splitlines() if self.step else []
        self._offer("".join(f"\n    {line}" for line in lines))

    def _undo(self) -> None:
        if self._history:
            click.echo(f"Taking back: {ast.unparse(self._history.pop())}")
        self._replay()
        self._show()

    def _restart(self) -> None:
        self._history.clear()
        self._undo()

    def _help(self) -> None:
        for word, meaning in COMMANDS.items():
            click.echo(f"  {word:<8} {meaning}")
        click.echo("Anything else is Python. help(qp.post_send) describes a verb, and Tab completes names.")

    def _quit(self) -> None:
        self.has_quit = True
