"""Whether an ELF program would get its verbs from the preloaded library."""

import mmap
import os
import re
import stat
import subprocess
from collections.abc import Iterator
from typing import NamedTuple

from elftools.common.exceptions import ELFError
from elftools.elf.dynamic import DynamicSegment
from elftools.elf.elffile import ELFFile
from elftools.elf.sections import SymbolTableSection

from .._engine import _binding
from .result import Result, Severity

ELF_MAGIC = b"\x7fELF"
_VERBS_MESSAGE = b"libibverbs: Fatal: "  # which stripping leaves in
_FIRST_VERB = "ibv_get_device_list"
_RELINK = "link it dynamically, with libibverbs.so in place of libibverbs.a and without -static"


class _Elf(NamedTuple):
    architecture: str
    loader: str | None
    is_library: bool


def _read(path: str) -> _Elf:
    with open(path, "rb") as file:
        elf = ELFFile(file)
        loaders = [os.fsdecode(segment.data().rstrip(b"\0")) for segment in elf.iter_segments("PT_INTERP")]
        dynamic = [segment for segment in elf.iter_segments() if isinstance(segment, DynamicSegment)]
        tags = {tag.entry.d_tag for segment in dynamic for tag in segment.iter_tags()}
        architecture = f"{elf.elfclass}-bit {elf.get_machine_arch()}"
    return _Elf(architecture, next(iter(loaders), None), not tags.isdisjoint({"DT_SONAME", "DT_NEEDED"}))


def _holds_libibverbs(path: str) -> bool:
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
        return contents.find(_VERBS_MESSAGE) >= 0


def _exports_verbs(path: str) -> bool:
    """A library that does calls them through the loader, and so gets ours."""
    with open(path, "rb") as file:
        table = ELFFile(file).get_section_by_name(".dynsym")
        symbols = table.get_symbol_by_name(_FIRST_VERB) if isinstance(table, SymbolTableSection) else None
        return any(symbol["st_shndx"] != "SHN_UNDEF" for symbol in symbols or ())


def _libraries(path: str) -> Iterator[Result]:
    environment = {**os.environ, "LD_PRELOAD": "", "LC_ALL": "C"}
    listing = os.fsdecode(subprocess.run(["ldd", os.path.realpath(path)], env=environment, capture_output=True).stdout)
    for name in dict.fromkeys(re.findall(r"^\t(.+) => not found$", listing, re.MULTILINE)):
        fix = "install it, or add its directory to LD_LIBRARY_PATH"
        yield Result(Severity.PROBLEM, f"{path} needs {name}, which was not found", fix)
    for library in re.findall(r"^\t(?:.* => )?(/.*) \(0x\w+\)$", listing, re.MULTILINE):
        if _holds_libibverbs(library) and not _exports_verbs(library):
            yield Result(Severity.PROBLEM, f"{path} loads {library}, which has its own copy of libibverbs", _RELINK)


def _linking(path: str, elf: _Elf) -> Iterator[Result]:
    ours = _read(_binding.__file__)  # which was built with the preloaded library, and is never missing
    if elf.architecture != ours.architecture:
        text = f"{path} is for {elf.architecture}, and the preloaded library is for {ours.architecture}"
        yield Result(Severity.PROBLEM, text, f"build it for {ours.architecture}, or run it on its own kind of machine")
    elif elf.loader is None and not elf.is_library:
        yield Result(Severity.PROBLEM, f"{path} is statically linked, so nothing can be preloaded into it", _RELINK)
    elif elf.loader is not None and not os.path.exists(elf.loader):
        text = f"{path} needs the loader {elf.loader}, which this machine lacks"
        yield Result(Severity.PROBLEM, text, "build it against this machine's C library")
    elif _holds_libibverbs(path) and not (elf.is_library and elf.loader is None and _exports_verbs(path)):
        yield Result(
            Severity.PROBLEM, f"{path} has its own copy of libibverbs, which would not see the fabric", _RELINK
        )
    else:
        yield from _libraries(path)


def _privileges(path: str) -> Iterator[Result]:
    """The loader ignores LD_PRELOAD in a program that gains any."""
    status = os.stat(path)
    if os.statvfs(path).f_flag & os.ST_NOSUID:
        return
    gains = {
        "is setuid": status.st_mode & stat.S_ISUID and status.st_uid != os.getuid(),
        "is setgid": status.st_mode & stat.S_ISGID and status.st_gid != os.getgid(),
        "has file capabilities": os.getuid() != 0 and "security.capability" in os.listxattr(path),
    }
    for gain in filter(gains.get, gains):
        fix = "run a plain copy of it, made with `cp`. The emulated device needs no privileges"
        yield Result(Severity.PROBLEM, f"{path} {gain}, so the loader ignores LD_PRELOAD", fix)


def check_binary(path: str) -> Iterator[Result]:
    yield from _privileges(path)
    try:
        elf = _read(path)
    except (ELFError, MemoryError, OSError, OverflowError, ValueError):  # the last four for wild sizes and offsets
        yield Result(Severity.PROBLEM, f"{path} is a damaged ELF file", "build or copy it again")
    else:
        yield from _linking(path, elf)
