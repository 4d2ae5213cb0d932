"""A fault in hca-emu itself, which must never pass for one in the program under test."""

INTERNAL_ERROR = 125  # the exit status. env, timeout and docker also use it for a failure of their own


class InternalError(Exception):
    """It has the original exception as its cause or, if that was in another process, what that printed as its text."""
