"""Interactive lessons. A lesson is one Python file that defines `LESSON`; see docs/learning.md."""

from .attempt import Attempt
from .catalogue import find_lesson, lesson_names
from .grading import Grade, grade
from .lesson import Lesson, Scene, Step

__all__ = ["Attempt", "Grade", "Lesson", "Scene", "Step", "find_lesson", "grade", "lesson_names"]
