"""Real files for the parts of the tree that programs look at, written when they look."""

import contextlib
import os
import stat

from ..._engine import lib
from ...core.host import KernelHost
from ...runner.environment import remove
from ..messages import Reply
from .sysfs import tree_of
from .tree import Directory, Node, Special, Symlink, resolve

_NAME = "hca-emu-tree"  # by which the shim knows a path in the mirror
_KINDS = {Directory: 1, str: 2, int: 2, Special: 3, Symlink: 4}  # the shim's enum kind


class Mirror:
    def __init__(self, directory: str) -> None:
        self._directory = directory
        self._roots: dict[KernelHost, tuple[Directory, str]] = {}
        self._filled: dict[str, int] = {}  # at which count of the wiring

    def look_up(self, host: KernelHost, path: str, *, follow: bool, opening: bool) -> Reply:
        """The body is the path that libc should be given. With `wiring`, the shim may remember its directory."""
        actor = host.fabric.engine.actor
        wiring = lib.hca_route_generation(actor)  # before any value is read
        if host not in self._roots:
            self._roots[host] = tree_of(host), f"{self._directory}/{_NAME}/{len(self._roots)}"
        tree, root = self._roots[host]
        shown, node = resolve(tree, path, follow=follow)
        if node is None:
            return Reply(body=shown)
        real = root + shown
        fields = {"kind": _KINDS[type(node)], "rdev": os.makedev(*node[:2]) if isinstance(node, Special) else 0}
        # Whoever reads one attribute is likely to want its neighbours.
        listed, whole = (shown, node) if opening else ("", None)
        if isinstance(node, str | int):
            listed, whole = resolve(tree, os.path.dirname(shown), follow=True)
        if isinstance(whole, Directory) and whole.is_steady:
            if self._filled.get(root + listed) != wiring:
                _fill(root + listed, whole)
                self._filled[root + listed] = wiring
            return Reply(fields | {"wiring": wiring}, real, [lib.hca_live_arena_fd(actor)])
        os.makedirs(os.path.dirname(real), exist_ok=True)
        _place(real, node)
        if opening and isinstance(node, Directory):
            _fill(real, node)
        return Reply(fields, real)


def _fill(path: str, directory: Directory) -> None:
    entries = directory.entries()
    os.makedirs(path, exist_ok=True)
    for name in set(os.listdir(path)).difference(entries):
        remove(f"{path}/{name}")
    for name, node in entries.items():
        _place(f"{path}/{name}", node)


def _place(path: str, node: Node) -> None:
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
    draft = f"{path.rpartition(_NAME)[0]}draft"
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT, 0o444), "wb", buffering=0) as new:
        new.write(content)
    os.replace(draft, path)
