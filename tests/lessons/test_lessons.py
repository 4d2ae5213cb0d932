import json
import sys

import pexpect
import pytest
from click.testing import CliRunner

from hca_emu.cli import main
from hca_emu.lessons import find_lesson, grade, lesson_names

# For each lesson: a step, a wrong answer to it, and words of the explanation that it gets.
WRONG = {
    "memory": (0, "peer_pd.reg_mr(buffer, hca.Access.REMOTE_WRITE)", "need LOCAL_WRITE too"),
    "states": (1, "qp.modify(state=hca.QPState.RTS)", "cannot move RC QP"),
    "send": (0, "qp.post_send(message); run", "had no receive posted"),
    "rnr": (1, "cq.wait()", "4 attempts got an RNR NAK"),
    "lost-ack": (0, "qp.post_fetch_add(old, counter.remote(4), 1); cq.wait()", "FATAL_NAK"),
    "errors": (2, "qp.modify(state=hca.QPState.RTS)", "from ERR to RTS"),
    "ports": (1, "a.port.wait_active()", "nothing more can happen"),
    "race": (1, "qp.post_send(b'x'); cq.wait()", "INIT"),
}


def answers(name):
    return [step.answer.strip() + "\n" for step in find_lesson(name).steps]


def learn(*arguments, typed=""):
    return CliRunner().invoke(main, ["learn", *map(str, arguments)], input=typed, env={"COLUMNS": "110"})


def check(tmp_path, name, content, *options):
    file = tmp_path / "answers.py"
    file.write_bytes(content.encode() if isinstance(content, str) else content)
    result = learn(name, "--check", file, *options)
    return result.exit_code, json.loads(result.stdout)


def test_the_list_names_every_lesson():
    assert list(WRONG) == lesson_names()
    assert all(name in learn().output for name in WRONG)


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_answer_is_explained_and_can_be_undone_and_the_lesson_finished(name):
    at, wrong, explanation = WRONG[name]
    right = answers(name)
    stuck = learn(name, typed="".join([*right[:at], wrong, "\n"]))
    assert stuck.exit_code == 1
    assert explanation in " ".join(stuck.output.split())
    assert f"Step {at + 1} is done" not in stuck.output
    finished = learn(name, typed="".join([*right[:at], wrong, "\n", "undo\n" * (wrong.count(";") + 1), *right[at:]]))
    assert finished.exit_code == 0, finished.output


@pytest.mark.parametrize("name", WRONG)
def test_each_step_needs_its_own_answer(name):
    lesson, right = find_lesson(name), answers(name)
    grades = [grade(lesson, "".join(right[:count])) for count in range(len(right) + 1)]
    assert [result.steps_done for result in grades] == list(range(len(right) + 1))
    assert grades[-1].mistakes == []


def test_a_wrong_psn_passes_every_modify_and_fails_at_the_send():
    result = learn("states", typed="".join(answers("states")).replace("sq_psn=1000", "sq_psn=2000"))
    assert "Step 3 is done" in result.output
    assert "RETRY_EXC_ERR" in result.output
    assert result.exit_code == 1


def test_progress_comes_from_the_fabric_and_not_from_names_or_text():
    lesson = find_lesson("memory")
    assert grade(lesson, "buffer = bytearray(9)\n" + answers("memory")[0]).steps_done == 0
    assert grade(lesson, "anything = peer_pd.reg_mr(buffer, 3)").steps_done == 1


def test_hints_can_be_turned_off():
    assert "post_recv" in learn("send", typed="hint\n").output
    assert "post_recv" not in learn("send", "--no-hints", typed="hint\nanswer\n").output


def test_closing_things_does_not_end_the_lesson():
    result = learn("rnr", typed="fabric.close()\n1 +* 2\nqp.close()\nrestart\n" + "".join(answers("rnr")))
    assert "taken back" in result.output
    assert "SyntaxError" in result.output
    assert result.exit_code == 0


@pytest.mark.parametrize(
    "saved",
    [str, lambda text: "\ufeff# Mine\r\n\r\n" + text.replace("\n", "\r\n"), lambda text: text.replace("step", "Step")],
    ids=["plain", "windows", "capitals"],
)
def test_a_file_of_right_answers_passes(tmp_path, saved):
    status, report = check(tmp_path, "send", saved("print('noise')\n" + "".join(answers("send"))))
    assert (status, report["passed"], report["mistakes"]) == (0, True, [])


@pytest.mark.parametrize(
    ("second_line", "message"),
    [("qp.post_recv(b'')\nexit(0)", "receive"), ("while True: pass", "still running"), ("My answers", "not Python")],
)
def test_a_file_that_falls_short_fails_with_the_line(tmp_path, second_line, message):
    status, report = check(tmp_path, "3", f"peer.post_recv(inbox)\n{second_line}\n", "--timeout", "1")
    assert (status, report["passed"], report["steps"][1]["done"]) == (1, False, False)
    assert [mistake["line"] for mistake in report["mistakes"]] == [2]
    assert message in report["mistakes"][0]["message"]


def test_a_teachers_file_is_a_lesson_and_a_broken_one_is_named(tmp_path, request):
    example = request.config.rootpath / "examples" / "lesson_sqd.py"
    assert learn(example, typed="".join(answers(str(example)))).exit_code == 0
    broken = tmp_path / "broken.py"
    broken.write_text("import hca_emu\nLESSON = Lessen()\n")
    result = learn(broken)
    assert result.exit_code == 2
    assert "broken.py, line 2: NameError" in result.output


def test_a_lesson_in_a_real_terminal():
    terminal = pexpect.spawn(sys.executable, ["-m", "hca_emu", "learn", "4"], encoding="utf-8", timeout=60)
    terminal.expect_exact(">>> ")
    terminal.send("half a line")
    terminal.expect_exact("half a line")
    terminal.sendintr()
    terminal.expect_exact(">>> ")
    terminal.sendline("qp.post_se\tb'early')")
    for line in "".join(answers("rnr")).splitlines()[1:]:
        terminal.expect_exact(">>> ")
        terminal.sendline(line)
    terminal.expect_exact("That completes")
    terminal.expect(pexpect.EOF)
    terminal.close()
    assert terminal.exitstatus == 0
