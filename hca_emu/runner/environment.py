"""What a run gives its programs: a private directory, and the environment that puts the shim under them."""

import contextlib
import fcntl
import os
import zlib
from collections.abc import Iterator

from ..uapi.libc import remove_tree
from ..uapi.shim import SHIM
from . import SOCKET_VARIABLE

_LONGEST_TMPDIR = 70  # leaves room for our names in the 107 bytes of a socket's path
_NAME_BYTES = 6
_PRELOAD_SEPARATORS = frozenset(" :$")  # LD_PRELOAD has no way to quote them


@contextlib.contextmanager
def run_directory() -> Iterator[str]:
    """Made by hand, because importing tempfile and shutil would take a tenth of a short run."""
    parent = os.environ.get("TMPDIR", "")
    usable = os.path.isabs(parent) and os.access(parent, os.W_OK) and _PRELOAD_SEPARATORS.isdisjoint(parent)
    if not usable or len(os.fsencode(parent)) > _LONGEST_TMPDIR:
        parent = "/tmp"
    # A lock on a shared file system may not be seen from another machine, so each looks after only its own.
    prefix = f"hca-emu-{zlib.crc32(os.fsencode(os.uname().nodename)) >> 16:04x}"
    _remove_abandoned(parent, prefix)
    path, lock = _make_locked(parent, prefix)
    try:
        yield path
    finally:
        with contextlib.suppress(FileNotFoundError):
            remove_tree(path)
        os.close(lock)


def _make_locked(parent: str, prefix: str) -> tuple[str, int]:
    """Until it is locked, another run may take it for abandoned."""
    while True:
        path = os.path.join(parent, prefix + os.urandom(_NAME_BYTES).hex())
        os.mkdir(path, 0o700)
        with contextlib.suppress(FileNotFoundError):
            lock = os.open(path, os.O_DIRECTORY)
            with contextlib.suppress(OSError):  # A file system without locks refuses the other runs too.
                fcntl.flock(lock, fcntl.LOCK_EX)
            if os.path.exists(path):
                return path, lock
            os.close(lock)


def _remove_abandoned(parent: str, prefix: str) -> None:
    """A supervisor that was killed has left its directory, but not its lock."""
    names = os.listdir(parent) if os.access(parent, os.R_OK) else []
    for name in [name for name in names if name.startswith(prefix) and len(name) == len(prefix) + 2 * _NAME_BYTES]:
        with contextlib.suppress(OSError), contextlib.ExitStack() as undo:
            lock = os.open(path := os.path.join(parent, name), os.O_DIRECTORY | os.O_NOFOLLOW)
            undo.callback(os.close, lock)
            if os.fstat(lock).st_uid == os.geteuid():
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                remove_tree(path)


def program_environment(shim: str, directory: str, socket_path: str) -> dict[str, str]:
    if not _PRELOAD_SEPARATORS.isdisjoint(shim):
        # The link is to the directory, so that the shim still finds the engine beside it.
        os.symlink(os.path.dirname(shim), os.path.join(directory, "lib"))
        shim = os.path.join(directory, "lib", SHIM)
    # The user's own libraries stay in front, to wrap ours as they would libibverbs. An outer run's shim goes.
    theirs = os.environ.get("LD_PRELOAD", "").replace(":", " ").split()
    preloads = [*(path for path in theirs if os.path.basename(path) != SHIM), shim]
    asan_options = ["verify_asan_link_order=0", *filter(None, [os.environ.get("ASAN_OPTIONS")])]
    return {
        **os.environ,
        "LD_PRELOAD": ":".join(preloads),
        "ASAN_OPTIONS": ":".join(asan_options),
        SOCKET_VARIABLE: socket_path,
    }
