import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner

import hca_emu as hca
from hca_emu.cli import main

SUBJECTS = ["rc", "uc", "ud", "xrc", "port"]


def draw(*arguments):
    result = CliRunner().invoke(main, ["states", *arguments])
    assert result.exit_code == 0, result.output
    return result.output


def facts(subject, profile="generic"):
    machine = hca.state_diagram(subject, profile).machines[0]
    return {state.name: " ".join(fact for _, fact in state.facts) for state in machine.states}


def moves(subject):
    return {(move.start, move.end): move for move in hca.state_diagram(subject).machines[0].moves}


def test_posting_and_receiving_in_each_state_is_as_the_specification_has_it():
    assert facts("ud") == {
        "RESET": "EINVAL EINVAL dropped",
        "INIT": "queued EINVAL dropped",
        "RTR": "queued EINVAL received",
        "RTS": "queued sent received",
        "SQD": "queued queued received",
        "SQE": "queued flushed received",
        "ERR": "flushed flushed dropped",
    }


def test_a_port_passes_more_in_each_state():
    assert facts("port") == {
        "DOWN": "dropped dropped dropped",
        "INIT": "pass dropped dropped",
        "ARMED": "pass pass dropped",
        "ACTIVE": "pass pass pass",
    }
    assert set(moves("port")) == {("DOWN", "INIT"), ("INIT", "ARMED"), ("ARMED", "ACTIVE"), ("any", "DOWN")}


def test_a_failed_send_is_fatal_only_to_a_reliable_qp():
    assert "SQE" not in facts("rc")
    assert "send" in moves("rc")["RTS", "ERR"].cause
    assert moves("uc")["RTS", "SQE"].cause == "a send fails"
    assert moves("rc")["any", "ERR"].but == ("RESET",)


@pytest.mark.parametrize("profile", hca.profile_names())
def test_every_profile_can_be_drawn_and_shows_its_own_choices(profile):
    assert ("SQD" in facts("rc", profile)) == hca.load_profile(profile).sqd
    assert facts("port", profile)["ACTIVE"] == "pass pass pass"


@pytest.mark.parametrize("form", ["text", "svg", "dot", "mermaid"])
def test_every_format_names_what_a_move_needs(form):
    drawing = draw("RC", "--format", form)
    assert all(name in drawing for name in ("dest_qp_num", "max_dest_rd_atomic", "rnr_retry", "flushed"))


@pytest.mark.parametrize("subject", SUBJECTS)
def test_graphviz_and_our_svg_draw_the_same_states(subject):
    laid_out = subprocess.run(
        ["dot", "-Tplain"], input=draw(subject, "--format", "dot"), capture_output=True, text=True, check=True
    )
    nodes = [line.split()[1].split("_")[0] for line in laid_out.stdout.splitlines() if line.startswith("node")]
    boxes = ElementTree.fromstring(draw(subject, "--format", "svg")).iterfind(".//*[@data-state]")
    assert sorted(box.get("data-state") for box in boxes) == sorted(node for node in nodes if node != "any")


def test_the_picture_in_the_readme_is_current():
    assert (Path(__file__).parents[2] / "docs/images/rc-states.svg").read_text() == draw("rc", "--format", "svg")


def test_a_device_without_the_qp_type_says_so():
    result = CliRunner().invoke(main, ["states", "xrc", "--profile", "ehca"])
    assert result.exit_code == 1
    assert "XRC" in result.output
