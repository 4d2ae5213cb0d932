"""State machines, and their drawings."""

from .machine import ANY, DiagramState, Machine, Move, qp_machine
from .source import to_dot, to_mermaid
from .svg import to_svg
from .text import to_text

__all__ = ["ANY", "DiagramState", "Machine", "Move", "qp_machine", "to_dot", "to_mermaid", "to_svg", "to_text"]
