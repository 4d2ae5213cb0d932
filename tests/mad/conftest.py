from management import a, b  # noqa: F401
