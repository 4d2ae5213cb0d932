from endpoints import fabric  # noqa: F401
from management import a, b  # noqa: F401
