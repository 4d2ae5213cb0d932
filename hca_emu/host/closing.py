"""Objects that are held until they are closed."""

from typing import Protocol, Self


class Closeable(Protocol):
    def close(self) -> object: ...


class ClosesOnExit:
    """Makes a class that has a `close` method a context manager, which calls that at the end of the block."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self: Closeable, *exc_info: object) -> None:
        self.close()
