"""Faults under real programs: run's options, --config and ctl."""

import json

import pytest

RETRY_EXC_ERR = 12


def test_the_nth_data_verb_of_a_program_fails(run, flawed):
    options = ["--fail", "ibv_post_recv:1:EINVAL", "--fail", "post_send:2+", "--fail", "req_notify_cq:3:1"]
    options += ["--fault", "fail poll_cq EIO nth=2 host=node1 program=flawed"]
    assert run(flawed, "data_verbs", options=options).stdout.split() == ["22,0,0,0", "0,12,0,-5", "0,12,1,0"]


def test_an_allocation_fails_inside_its_verb(run, flawed):
    result = run(flawed, "data_verbs", options=["--fail", "alloc.mpt:1"], status=1)
    assert "ibv_reg_mr" in result.stderr
    assert "the fault `fail alloc.mpt ENOMEM nth=1` failed it" in result.stderr


@pytest.mark.parametrize("fault", ["flap node0 at_byte=40M", "drop kind=write at_byte=41943040"])
def test_a_huge_write_is_cut_at_the_same_packet_every_time(run, flawed, fault):
    for _ in range(2):
        status, arrived = map(int, run(flawed, "huge_write", options=["--fault", fault]).stdout.split())
        assert (status, arrived) == (RETRY_EXC_ERR, (40 << 20) - 1024)


def test_a_pause_holds_only_the_thread_that_calls(run, flawed):
    run(flawed, "overtakes_a_paused_thread", options=["--fault", "pause alloc_pd 1000"])


def test_a_fault_for_another_program_never_fires_and_fails_the_run(run, flawed):
    faults = ["--fault", "fail alloc_pd program=other", "--fault", "drop mad=cm optional"]
    result = run(flawed, "loops_and_gives_up_cleanly", options=faults, status=1)
    assert result.stderr == "hca-emu: the fault `fail alloc_pd program=other` never fired: it matched 0 time(s)\n"


def test_loss_is_made_good_by_retransmission(run, flawed):
    assert run(flawed, "huge_write", options=["--loss", "0.001"]).stdout.split() == ["0", str(64 << 20)]


def test_loss_needs_packets_but_need_not_hit_one(run, flawed):
    run(flawed, "data_verbs", options=["--loss", "0.000000001"])
    assert "never fired" in run("true", options=["--loss", "0.5"], status=1).stderr


def test_a_config_file_is_read_as_options_that_the_command_line_adds_to_or_overrides(run, tmp_path):
    (tmp_path / "small.toml").write_text("format = 1\nmax_qp = 7")
    lines = ["format = 1", "Hosts = 5", 'profile = "small.toml"', 'device_name = "first"']
    lines += ['faults = ["drop optional"]', "[set]", "max_cq = 9"]
    (tmp_path / "run.toml").write_text("\r\n".join(lines), encoding="utf-8-sig")
    options = ["--device-name", "last", "--config", str(tmp_path / "run.toml"), "--fault", "hold optional"]
    output = run("sh", "-c", "HCA_EMU_HOST=node4 ibv_devinfo -v; hca-emu ctl fault list", options=options).stdout
    for expected in ("hca_id: last", "max_qp: 7", "max_cq: 9", "1: drop optional", "2: hold optional"):
        assert expected in " ".join(output.split())


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("format = 2", "has format 2; this version reads `format = 1`"),
        ("format = 1\nhots = 2", "perhaps hosts was meant"),
        ("format = 1\nhosts = 2.5", "run.toml: hosts is 2.5"),
        ("format = 1\ncheck = 'no'", "it must be true or false"),
    ],
)
def test_a_bad_config_file_stops_the_run(run, tmp_path, text, complaint):
    (tmp_path / "run.toml").write_text(text)
    result = run("echo", "ran", options=["--config", str(tmp_path / "run.toml")], status=1)
    assert (result.stdout, complaint in result.stderr) == ("", True)


def test_ctl_holds_a_mad_and_waits_without_sleeping(run):
    script = """set -e
        held=$(hca-emu ctl fault hold mad=cm.REP)
        rping -s -p 7000 -C 1 >&2 &
        hca-emu ctl wait listener 7000 --host node0 --while $!
        HCA_EMU_HOST=node1 rping -c -a 127.0.10.1 -p 7000 -C 1 >&2 &
        hca-emu ctl wait fault $held
        hca-emu ctl status --json
        hca-emu ctl fault release $held
        wait $!
        hca-emu ctl wait call post_send --count 2 --host node1 --program rping
    """
    server, client = (host["processes"][0]["qps"][0] for host in json.loads(run("sh", "-c", script).stdout)["hosts"])
    assert (server["state"], server["peer"]["qp_num"], server["receives_queued"]) == ("RTS", client["qp_num"], 1)
    assert (client["state"], client["peer"], client["error"]) == ("INIT", None, None)


def test_a_wait_says_how_things_stand_when_it_gives_up(run):
    script = "hca-emu ctl wait qp rts --timeout 0.01; true & hca-emu ctl wait listener --while $!"
    timeout, ended = run("sh", "-c", script, status=1).stderr.splitlines()
    assert timeout == "Error: waited 0.01 s, and there are not 1 QP(s) in RTS, but none at all"
    assert ended.endswith("has ended, and no rdma_cm listener has come")
