import re
from pathlib import Path

import pytest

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
