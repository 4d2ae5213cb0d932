"""A mistake in hca-emu ends the run as hca-emu's, and not as a program's failure."""

import socket

import pytest

from hca_emu.testing import InternalError
from hca_emu.testing.live import LiveFabric

VERB = "hca_emu.verbs:Context.query_port"


@pytest.fixture
def inject_bug(tmp_path, monkeypatch):
    """Make a method raise in every Python process that starts from now on, if `when` holds there."""

    def inject_bug(method, error="ValueError", when="True"):
        owner, _, name = method.rpartition(".")
        (tmp_path / "sitecustomize.py").write_text(f"""
import pkgutil, sys

def buggy(*arguments, **keywords):
    raise {error}("a typo of ours")

if {when}:
    setattr(pkgutil.resolve_name({owner!r}), {name!r}, buggy)
""")
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    return inject_bug


def assert_is_ours(stderr):
    assert "Traceback" in stderr
    assert "a typo of ours" in stderr
    assert stderr.count("hca-emu: internal error") == 1


@pytest.mark.parametrize(
    ("method", "error", "script"),
    [
        (VERB, "ValueError", "ibv_devinfo"),
        (VERB, "TypeError", "ibv_devinfo"),
        (VERB, "FileNotFoundError", "ibv_devinfo"),
        ("hca_emu.uapi.ucma.channel:ChannelFile.write", "KeyError", "rping -s"),
        ("hca_emu.subnet.sm:SubnetManager.reregister", "ValueError", "hca-emu ctl sm reregister"),
        ("hca_emu.sim:Scheduler._fire_timer", "OSError", "true"),
        ("hca_emu.fabric:Fabric.add_host", "AttributeError", "true"),
        ("hca_emu.fabric:Fabric.add_host", "ValueError", "true"),
    ],
)
def test_a_run_ends_with_status_125_and_a_traceback(run, inject_bug, method, error, script):
    inject_bug(method, error)
    assert_is_ours(run("sh", "-c", f"{script}; sleep 30", options=["--sm-delay", "0.01"], status=125).stderr)


def test_one_in_drawing_the_timeline_is_not_taken_for_bad_input(run, inject_bug):
    inject_bug("hca_emu.render.timeline.html.render")
    assert_is_ours(run("true", options=["--timeline", "page.html"], status=125).stderr)


@pytest.mark.parametrize(("command", "fault"), [("sweep", "fail"), ("explore", "pause")])
def test_a_search_that_meets_one_reports_no_finding(hca_emu, inject_bug, tmp_path, command, fault):
    inject_bug("hca_emu.fabric:Host.open", when=f"any(word.startswith({fault!r}) for word in sys.orig_argv)")
    result = hca_emu(command, "ibv_devinfo", status=125)
    assert_is_ours(result.stderr)
    assert not result.stdout
    assert not list(tmp_path.glob("*.toml"))


def test_a_command_may_exit_with_125_itself(hca_emu):
    result = hca_emu("sweep", "sh", "-c", "ibv_devinfo || exit 125", status=0)
    assert "exit 125" in result.stderr


def test_a_live_fabric_raises_it_in_place_of_the_program_s_failure(inject_bug):
    inject_bug(VERB)
    with pytest.raises(InternalError, match="a typo of ours"), LiveFabric() as live:
        live.run("ibv_devinfo")


def test_a_live_fabric_raises_it_even_if_the_test_ignores_the_program(inject_bug):
    inject_bug(VERB)
    with pytest.raises(InternalError, match="a typo of ours"), LiveFabric() as live:
        live.start("sh", "-c", "ibv_devinfo; true").finish()


@pytest.mark.parametrize("command", ["sweep", "explore"])
def test_a_full_disk_is_not_the_failure_of_a_searched_command(hca_emu, command):
    result = hca_emu(command, "--trace", "/dev/full", "ibv_devinfo", status=2)
    assert result.stderr.endswith("cannot write the trace /dev/full: No space left on device\n")
    assert "must succeed" not in result.stderr


@pytest.mark.parametrize("content", ["[1]", '{"calls": [], "per_site": 1, "mine": 2}', "notes"])
def test_a_trial_file_that_no_search_made_is_refused(hca_emu, tmp_path, content):
    (tmp_path / "mine").write_text(content)
    assert "only for `sweep`" in hca_emu("run", "--trial-file", "mine", "true", status=1).stderr
    assert (tmp_path / "mine").read_text() == content


def test_removing_a_device_fails_a_wait_for_its_port_and_not_the_run(monkeypatch):
    with LiveFabric() as live:
        receive = socket.recv_fds

        def remove_once_the_wait_is_accepted(*arguments):
            reply = receive(*arguments)
            monkeypatch.undo()
            live.client.change("device", host="node1", remove=True)
            return reply

        monkeypatch.setattr(socket, "recv_fds", remove_once_the_wait_is_accepted)
        with pytest.raises(OSError, match="node1 has no device"):
            live.client.wait("port", 30, state="ARMED", host="node1")
        live.run("ibv_devinfo")


@pytest.mark.parametrize(
    ("words", "status"),
    [
        (["--silence", "nothing", "true"], 1),
        (["--memlock", "lots", "true"], 1),
        (["--device-name", "a b", "true"], 1),
        (["--config", "nul.toml", "true"], 1),
        (["--config", "long.toml", "true"], 1),
        (["--timeout", "nan", "true"], 2),
        ([""], 2),
    ],
)
def test_bad_input_is_not_one(hca_emu, tmp_path, words, status):
    (tmp_path / "nul.toml").write_text('format = 1\ntrace = "a\\u0000"')
    (tmp_path / "long.toml").write_text(f"format = 1\nhosts = 0x{'f' * 5000}")
    assert "Traceback" not in hca_emu("run", *words, status=status).stderr
