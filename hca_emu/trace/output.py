"""Every file that hca-emu writes for a user goes through here, so that a slip on a command line destroys nothing."""

import contextlib
import errno
import fcntl
import io
import itertools
import os
import re
import stat
from collections.abc import Iterable, Mapping
from typing import BinaryIO, ClassVar

from ..errors import InputError

Path = str | os.PathLike[str]

_OPENING_BYTES = 16 << 10


def _identity(path: Path) -> object:
    """The same for every name of a file, whether or not it exists yet."""
    try:
        status = os.stat(path)
    except OSError:
        return os.path.realpath(path)
    return status.st_dev, status.st_ino


def require_distinct(outputs: Mapping[str, Path | None], inputs: Iterable[Path] = ()) -> None:
    """Raises ValueError if two outputs are one file, or one is an input. The keys are the options that name them."""
    files = {option: _identity(path) for option, path in outputs.items() if path is not None}
    for one, other in itertools.combinations(files, 2):
        if files[one] == files[other] != _identity(os.devnull):
            raise InputError(f"{one} and {other} name the same file")
    for option, path in itertools.product(files, inputs):
        if os.path.isfile(path) and files[option] == _identity(path):
            raise InputError(f"{option} would overwrite {os.fspath(path)}, which is an input of this command")


def _open_or_create(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_CREAT, 0o666)


def _standard_stream(status: os.stat_result) -> int | None:
    for fd in (1, 2):
        with contextlib.suppress(OSError):
            if os.path.samestat(status, os.fstat(fd)):
                return fd
    return None


class Output:
    """A file of one kind. Making it refuses a path that holds anything else, and changes nothing until commit().

    It is written from inside verbs, so a failure to write waits until close(), and the run goes on.
    """

    noun: ClassVar[str]
    opening: ClassVar[bytes]  # a pattern for how files of this kind begin, in every release

    def __init__(self, path: Path) -> None:
        self._name = f"the {self.noun} {os.fspath(path)}"
        self._error: OSError | None = None
        self._created: str | None = None
        self._is_stream = False  # which has no old content to replace
        try:
            self._file = self._open(path)
        except OSError as error:
            raise self._failure(error) from None
        self._pending = io.BytesIO()
        self._sink: BinaryIO = self._pending

    def _open(self, path: Path) -> BinaryIO:
        try:
            status = os.stat(path)
        except FileNotFoundError:
            self._created = os.path.realpath(path)
        else:
            if stat.S_ISFIFO(status.st_mode) or stat.S_ISCHR(status.st_mode):
                self._is_stream = True
                return open(path, "wb")
            if (fd := _standard_stream(status)) is not None:  # /dev/stdout, redirected to a log that has to stay
                self._is_stream = True
                return open(os.dup(fd), "wb")
            if stat.S_ISBLK(status.st_mode):
                raise OSError(errno.EEXIST, "it is a block device")
        with contextlib.ExitStack() as undo:
            file = undo.enter_context(open(path, "r+b", opener=_open_or_create))
            if not _lock(file, fcntl.LOCK_EX):
                raise OSError(errno.EBUSY, "another run, or a fabric that is still open, is writing it")
            start = os.pread(file.fileno(), _OPENING_BYTES, 0)
            if start and not re.match(self.opening, start, re.DOTALL):
                why = f"the file exists and is not a {self.noun} from hca-emu. Name another, or remove it first"
                raise OSError(errno.EEXIST, why)
            undo.pop_all()
        return file

    def _failure(self, error: OSError) -> OSError:
        return OSError(error.errno, f"cannot write {self._name}: {error.strerror}")

    @property
    def is_committed(self) -> bool:
        return self._sink is self._file

    def commit(self) -> None:
        """Replace the old content. Call it once nothing else about the command can be refused."""
        if self.is_committed:
            return
        self._sink = self._file
        try:
            if not self._is_stream:
                self._file.truncate(0)
        except OSError as error:
            self._error = self._failure(error)
        with self._pending:
            self._write(self._pending.getvalue())

    def _write(self, data: bytes) -> None:
        if self._error is None:
            try:
                self._sink.write(data)
            except OSError as error:
                self._error = self._failure(error)

    def save(self, content: bytes) -> None:
        """Write a file whose whole content is at hand."""
        self.commit()
        self._write(content)
        self.close()

    def close(self) -> None:
        """Raises OSError if the file is incomplete. Before commit(), it leaves the path as it was found."""
        if self._file.closed:
            return
        try:
            with self._file:
                if self._created and not self.is_committed:
                    os.unlink(self._created)
                self._file.flush()
                if not self._is_stream:
                    _lock(self._file, fcntl.LOCK_UN)  # a forked child may still have the descriptor
        except OSError as error:
            self._error = self._error or self._failure(error)
        if self._error is not None:
            raise self._error


def _lock(file: BinaryIO, operation: int) -> bool:
    """False if someone else has the lock. A file system that has no locks is no reason to refuse."""
    try:
        fcntl.flock(file, operation | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True
