"""Follow docs/tutorial.md as a reader would."""

import re
import shlex
from pathlib import Path

GUIDE = (Path(__file__).parents[2] / "docs" / "tutorial.md").read_text()


def test_each_command_prints_what_the_guide_shows(pytester):
    token, commands = None, 0
    for prose, language, block in re.findall(r"(.*?)```(\w+)\n(.*?)```", GUIDE, re.DOTALL):
        if language == "python":
            (pytester.path / re.findall(r"`(\w+\.py)`", prose)[-1]).write_text(block)
            continue
        for command, shown in re.findall(r"^\$ pytest (.*)\n((?:[^$].*\n)*)", block, re.MULTILINE):
            printed = pytester.runpytest(*shlex.split(command.replace("TOKEN", token or ""))).stdout.str()
            token = token or next(iter(re.findall(r"hca1-\w+", printed)), None)
            for line in shown.replace("TOKEN", token or "").splitlines():
                assert line in printed
            commands += 1
    assert commands == 5
