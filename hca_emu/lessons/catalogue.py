"""Finding a lesson: one of the course by name or number, or a teacher's file."""

import runpy
import traceback
from pathlib import Path

from ..errors import InputError
from ..errors.causes import listed
from .lesson import Lesson

_COURSE = Path(__file__).with_name("course")


def _course() -> dict[str, Path]:
    """The files are named lesson_NUMBER_NAME.py."""
    return {path.stem.split("_", 2)[2].replace("_", "-"): path for path in sorted(_COURSE.glob("lesson_*.py"))}


def lesson_names() -> list[str]:
    """Return the names of the built-in lessons, in their order."""
    return list(_course())


def find_lesson(name: str) -> Lesson:
    """Load a built-in lesson by its name or number, or run a Python file and return its `LESSON`.

    Raises:
        InputError: There is no such lesson or file, the file raises an error, or it sets no `LESSON`.
    """
    course = _course()
    numbered = {str(number): path for number, path in enumerate(course.values(), 1)}
    path = (course | numbered).get(name.lower(), Path(name))
    if not path.is_file():
        raise InputError(f"there is no lesson or file {name!r}; the lessons are {listed(list(course))}")
    try:
        lesson = runpy.run_path(str(path)).get("LESSON")
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        where = f"{path}, line {lines[-1]}" if lines else path
        raise InputError(f"cannot load {where}: {type(error).__name__}: {error}") from error
    if not isinstance(lesson, Lesson):
        raise InputError(f"{path} is not a lesson: it must set LESSON to a hca_emu.lessons.Lesson")
    return lesson
