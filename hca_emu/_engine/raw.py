"""The C engine's functions and structs, untyped.

Only this package may import this module, and the one module that owns each kind of engine object. The import contract
in pyproject.toml lists those. All other code calls their typed methods, and uses this package's constants and enums.
"""

from ._binding import ffi, lib  # type: ignore[import-untyped]

__all__ = ["ffi", "lib"]
