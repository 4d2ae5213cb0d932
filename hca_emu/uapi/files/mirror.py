"""Real files for the parts of the tree that programs look at, written when they look."""

import contextlib
import errno
import os
import stat
from collections.abc import Sequence

from ...core.host import KernelHost
from ..libc import remove_tree
from ..schema import MAX_TREE_PATH, PATH_KINDS, Reply, refused
from .sysfs import tree_of
from .tree import Directory, Node, Special, Symlink, resolve

_NAME = "hca-emu-tree"  # by which the shim knows a path in the mirror
_KINDS = {Directory: "directory", Special: "device", Symlink: "link"}  # or else an attribute


class Mirror:
    def __init__(self, directory: str) -> None:
        self._directory = directory
        self._roots: dict[KernelHost, tuple[Directory, str]] = {}
        self._filled: dict[str, int] = {}  # at which route generation

    def look_up(self, host: KernelHost, path: str, *, follow: bool, opening: bool) -> Reply:
        """Gives the path that libc should be given."""
        generation = host.fabric.engine.route_generation()  # before any value is read
        if host not in self._roots:
            self._roots[host] = tree_of(host), f"{self._directory}/{_NAME}/{len(self._roots)}"
        tree, root = self._roots[host]
        shown, node = resolve(tree, path, follow=follow)
        if node is None:
            return _reply(shown, "elsewhere")
        real = root + shown
        kind = _KINDS.get(type(node), "attribute")
        rdev = os.makedev(*node[:2]) if isinstance(node, Special) else 0
        # Whoever reads one attribute is likely to want its neighbours.
        listed, whole = (shown, node) if opening else ("", None)
        if isinstance(node, str | int):
            listed, whole = resolve(tree, os.path.dirname(shown), follow=True)
        if isinstance(whole, Directory) and whole.is_steady:
            if self._filled.get(root + listed) != generation:
                _fill(root + listed, whole)
                self._filled[root + listed] = generation
            return _reply(real, kind, rdev, generation, host.fabric.engine.shared_fds()[:1])
        os.makedirs(os.path.dirname(real), exist_ok=True)
        _create(real, node)
        if opening and isinstance(node, Directory):
            _fill(real, node)
        return _reply(real, kind, rdev)


def _reply(path: str, kind: str, rdev: int = 0, generation: int = 0, fds: Sequence[int] = ()) -> Reply:
    if len(encoded := os.fsencode(path)) >= MAX_TREE_PATH:
        return refused(errno.ENAMETOOLONG)
    return Reply({"kind": PATH_KINDS[kind], "rdev": rdev, "route_generation": generation, "path": encoded}, fds)


def _fill(path: str, directory: Directory) -> None:
    entries = directory.entries()
    os.makedirs(path, exist_ok=True)
    for name in set(os.listdir(path)).difference(entries):
        remove_tree(f"{path}/{name}")
    for name, node in entries.items():
        _create(f"{path}/{name}", node)


def _create(path: str, node: Node) -> None:
    with contextlib.suppress(FileExistsError):
        if isinstance(node, Directory):
            os.mkdir(path)
        elif isinstance(node, Symlink):
            os.symlink(node.target, path)
        elif isinstance(node, Special):
            os.mknod(path, stat.S_IFSOCK | 0o666)  # anyone may make one, and the shim calls it a character device
        else:
            _write(path, f"{node}\n".encode())


def _write(path: str, content: bytes) -> None:
    """A new value gets a new file, since someone may be reading the old one."""
    with contextlib.suppress(FileNotFoundError), open(path, "rb", buffering=0) as old:
        if old.read() == content:
            return
    temporary = f"{path.rpartition(_NAME)[0]}temporary"
    with open(os.open(temporary, os.O_WRONLY | os.O_CREAT, 0o444), "wb", buffering=0) as new:
        new.write(content)
    os.replace(temporary, path)
