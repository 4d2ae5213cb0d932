from endpoints import end, fabric, pair  # noqa: F401
