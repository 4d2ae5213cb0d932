"""A trace as one page for a browser. Python decides what each event means, and the script in page/ draws it."""

from .writer import TimelineWriter, write_timeline

__all__ = ["TimelineWriter", "write_timeline"]
