"""Grading a file of answers, by doing what it says and looking at the fabric."""

import ast
import contextlib
import inspect
import io
import signal
from collections.abc import Iterator
from typing import NamedTuple, NoReturn

from .attempt import Attempt
from .lesson import Lesson

FORMAT_VERSION = 1


class _OutOfTime(BaseException):
    """Not an Exception, so that an answer's own handlers let it pass."""


class Grade(NamedTuple):
    """The result of `grade`.

    Attributes:
        lesson: The lesson that was graded.
        steps_done: How many of its steps were done.
        mistakes: The line number and message of each statement that raised. They do not count against a step that was
            done.
    """

    lesson: Lesson
    steps_done: int
    mistakes: list[tuple[int, str]]

    @property
    def passed(self) -> bool:
        """Whether every step was done."""
        return self.steps_done == len(self.lesson.steps)

    def to_json(self) -> dict[str, object]:
        """Return it as a dictionary for `json.dumps`, with `version`, `lesson`, `passed`, `steps` and `mistakes`."""
        steps = [
            {"task": " ".join(inspect.cleandoc(step.task).split()), "done": number < self.steps_done}
            for number, step in enumerate(self.lesson.steps)
        ]
        mistakes = [{"line": line, "message": message} for line, message in self.mistakes]
        verdict = {"version": FORMAT_VERSION, "lesson": self.lesson.title, "passed": self.passed}
        return verdict | {"steps": steps, "mistakes": mistakes}


@contextlib.contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    def expire(*signal_and_frame: object) -> NoReturn:
        raise _OutOfTime

    handler, timer = signal.signal(signal.SIGALRM, expire), signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, *timer)


def grade(lesson: Lesson, answers: str | bytes, timeout: float = 30) -> Grade:
    """Run the source of a file of answers, without hints, and see which steps it does.

    The answers are Python, and run with the caller's rights. A syntax error counts as a mistake, and so does running
    for more than `timeout` real seconds. It uses SIGALRM, so call it from the main thread.
    """
    try:
        statements = ast.parse(answers).body
    except (SyntaxError, ValueError) as error:
        message = f"nothing was run, since the file is not Python in UTF-8: {getattr(error, 'msg', error)}"
        return Grade(lesson, 0, [(getattr(error, "lineno", None) or 1, message)])
    mistakes = []
    with Attempt(lesson, hints=False) as attempt, contextlib.redirect_stdout(io.StringIO()):
        line = 0
        try:
            with _time_limit(timeout):
                for statement in statements:
                    line = statement.lineno
                    if mistake := attempt.perform(statement):
                        mistakes.append((line, mistake))
                    if attempt.has_quit:
                        break
        except _OutOfTime:
            mistakes.append((line, f"still running after {timeout:g} s"))
    return Grade(lesson, attempt.steps_done, mistakes)
