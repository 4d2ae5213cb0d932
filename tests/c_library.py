"""Builds C code on the live tests' rig as a library that is linked to the real libibverbs."""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path

RIG = Path(__file__).parent / "live" / "programs"


@functools.cache
def _directory():
    return tempfile.TemporaryDirectory()


@functools.cache
def build(source):
    library = Path(_directory().name, f"lib{source.stem}.so")
    flags = ["-shared", "-fPIC", "-g", "-D_GNU_SOURCE", "-pthread", f"-I{RIG}"]
    subprocess.run(["cc", *flags, "-o", library, source, RIG / "rig.c", "-libverbs"], check=True)
    return str(library)


@functools.cache
def load(source):
    return ctypes.CDLL(build(source))
