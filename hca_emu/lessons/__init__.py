"""Interactive lessons. A lesson is one Python file that defines `LESSON`; see docs/learning.md."""

from .catalogue import find_lesson, lesson_names
from .grading import Grade, grade
from .lesson import Lesson, Scene, Step
from .sitting import Sitting

__all__ = ["Grade", "Lesson", "Scene", "Sitting", "Step", "find_lesson", "grade", "lesson_names"]
