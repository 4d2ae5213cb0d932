"""A file that a trace streams to."""

import os


class Output:
    """It is written from inside verbs, so a failure to write waits until the end, and the run goes on."""

    def __init__(self, path: str | os.PathLike[str], noun: str) -> None:
        self._name = f"the {noun} {os.fspath(path)}"
        self._error: OSError | None = None
        try:
            self._file = open(path, "wb")  # noqa: SIM115
        except OSError as error:
            raise self._failure(error) from None

    def _failure(self, error: OSError) -> OSError:
        return OSError(error.errno, f"cannot write {self._name}: {error.strerror}")

    def _write(self, data: bytes) -> None:
        if self._error is None:
            try:
                self._file.write(data)
            except OSError as error:
                self._error = self._failure(error)

    def close(self) -> None:
        """Raises OSError if the file is incomplete."""
        try:
            self._file.close()
        except OSError as error:
            self._error = self._error or self._failure(error)
        if self._error is not None:
            raise self._error
