from endpoints import end, pair  # noqa: F401
