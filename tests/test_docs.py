import ast
import importlib
import re
from pathlib import Path
from types import ModuleType

import pytest

import hca_emu as hca

ROOT = Path(__file__).parent.parent
README = ROOT / "README.md"
MANUAL = sorted(ROOT.glob("docs/*.md"))
PROGRAMS = [
    pytest.param(program, output, id=f"{page.stem}-{number}")
    for page in [README, *MANUAL]
    for number, (program, output) in enumerate(
        re.findall(r"^```python\n((?:(?!```).)*)```\s+```text\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE),
        1,
    )
]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def links(page):
    """The file and the anchor of each relative link."""
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose(page)):
        yield (page.parent / (path or page.name)).resolve(), anchor


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", [README, ROOT / "CHANGELOG.md", *MANUAL], ids=lambda page: page.name)
def test_every_relative_link_resolves(page):
    for file, anchor in links(page):
        assert file.exists()
        assert not anchor or anchor in anchors(file)


def test_the_readme_leads_to_every_page():
    assert {page.resolve() for page in MANUAL} <= {file for file, _ in links(README)}


@pytest.mark.parametrize(("program", "output"), PROGRAMS)
def test_a_program_prints_the_output_that_follows_it(program, output, capsys):
    exec(program, {})
    assert capsys.readouterr().out == output


def modules_in_the_api_reference():
    """`make docs` fails if a public name of one of these gets no entry."""
    return set(re.findall(r"automodule:: (\S+)", (ROOT / "docs" / "api.md").read_text()))


def test_the_api_reference_has_the_package_and_each_module_that_it_offers():
    offered = {f"hca_emu.{name}" for name in hca.__all__ if isinstance(getattr(hca, name), ModuleType)}
    assert {"hca_emu", "hca_emu.cm"} <= {"hca_emu", *offered} <= modules_in_the_api_reference()


def test_the_api_reference_has_each_name_that_the_manual_or_an_example_imports():
    sources = [file.read_text() for file in ROOT.glob("examples/*.py")]
    for page in [README, *MANUAL]:
        sources += re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    nodes = [node for source in sources for node in ast.walk(ast.parse(source)) if isinstance(node, ast.ImportFrom)]
    imported = {f"{node.module}.{name.name}" for node in nodes for name in node.names if "hca_emu" in node.module}

    documented = modules_in_the_api_reference()
    for name in list(documented):
        module = getattr(hca, name.partition(".")[2], None) or importlib.import_module(name)
        documented |= {f"{name}.{member}" for member in getattr(module, "__all__", vars(module))}
    assert imported
    assert imported - documented == set()


def test_the_files_that_the_internals_name_exist():
    paths = re.findall(r"`([\w.]+/[\w./]*)`", prose(ROOT / "docs" / "internals.md"))
    bases = [ROOT, ROOT / "c_ext", ROOT / "c_ext" / "engine"]
    assert paths
    assert [path for path in paths if not any((base / path).exists() for base in bases)] == []
