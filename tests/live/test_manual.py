"""docs/running-programs.md says what these tests run, and its recipe works."""

import ast
import importlib
import re
import shlex
import subprocess
from pathlib import Path

from live.ordinary_user import CHECKOUT
from live.pair import free_port

PAGE = (CHECKOUT / "docs" / "running-programs.md").read_text()
PACKAGES = "ibverbs-utils perftest rdmacm-utils qperf libfabric-bin ucx-utils infiniband-diags"


def packaged_programs():
    files = map(Path, subprocess.check_output(["dpkg-query", "--listfiles", *PACKAGES.split()], text=True).split("\n"))
    return {file.name for file in files if file.parent.name in ("bin", "sbin")} | {"opensm"}


def texts_of(file):
    """Its strings, but for docstrings, and its tests' parameters, which may be computed."""
    nodes = list(ast.walk(ast.parse(file.read_text())))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    yield from (str(node.value) for node in nodes if isinstance(node, ast.Constant) and node not in docstrings)
    for test in vars(importlib.import_module(f"live.{file.stem}")).values():
        yield from (str(mark.args[1:]) for mark in getattr(test, "__dict__", {}).get("pytestmark", ()))


def test_the_table_has_just_the_programs_that_are_tested():
    files = set(Path(__file__).parent.glob("test_*.py")) - {Path(__file__)}
    tested = {word for file in files for text in texts_of(file) for word in re.findall(r"\w+", text)}
    table = PAGE.partition("| Program | Run with |")[2].partition("\n\n")[0]
    listed = {name for row in table.splitlines()[2:] for name in re.findall(r"`(\w+)", row.split("|")[1])}
    assert listed == tested & packaged_programs()


def test_the_ci_recipe_passes_a_project_that_uses_rdma_and_fails_one_that_does_not(hca_emu, tmp_path):
    doctor, run = (shlex.split(line) for line in re.findall(r"^ +- run: hca-emu (.*)", PAGE, re.MULTILINE))
    hca_emu(*doctor, status=0)

    port = free_port()
    pingpong = f"ibv_rc_pingpong -n 9 -p {port}"
    both = f"{pingpong} & hca-emu ctl wait listener --tcp {port} && HCA_EMU_HOST=node1 {pingpong} localhost && wait $$!"
    (tmp_path / "Makefile").write_text(f"test:\n\t{both}\n")
    assert "9 iters" in hca_emu(*run, status=0).stdout

    (tmp_path / "Makefile").write_text("test:\n\techo no device, so falling back on TCP\n")
    assert "nothing in this run opened a device" in hca_emu(*run, status=1).stderr
