"""No command, and no call of the API, destroys a file that is not its own earlier output."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

import hca_emu as hca

KINDS = ("trace", "pcap", "timeline")
RECORD_ALL = [word for kind in KINDS for word in (f"--{kind}", kind)]


def contents(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.fixture
def earlier(tmp_path):
    """What the directory holds: an output of each kind, named after it, and a user's files."""
    with hca.Fabric(**{kind: tmp_path / kind for kind in KINDS}) as fabric:
        fabric.add_host()
    (tmp_path / "notes").write_text("<!doctype html><title>mine</title>\n")
    (tmp_path / "two.net").write_text('Hca 1 "a"\n[1] "b"[1]\n\nHca 1 "b"\n[1] "a"[1]\n')
    os.link(tmp_path / "trace", tmp_path / "linked")
    shutil.copy("/bin/true", tmp_path / "my_test")
    return contents(tmp_path)


@pytest.mark.parametrize(
    ("words", "status", "reason"),
    [
        ("run --timeline ./my_test server", 1, "is not a timeline"),
        ("run --trace new --timeline timeline --pcap trace true", 1, "is not a capture"),
        ("run --trace trace --pcap nowhere/pcap true", 1, "No such file"),
        ("run --trace trace --pcap linked true", 2, "same file"),
        ("run --trace new --pcap ./new true", 2, "same file"),
        ("run --pcap pcap cat pcap", 2, "an input"),
        ("run --topology two.net --trace two.net true", 2, "an input"),
        ("run ALL --fault drip true", 1, "drip"),
        ("run ALL --silence no-such-finding true", 1, "no-such-finding"),
        ("run ALL --memlock lots true", 1, "lots"),
        ("run ALL ./no-such-program", 127, "cannot run"),
        ("run --trace new ./notes", 126, "cannot run"),
        ("repro ehca-port-race ALL --set sm_delay=-1", 2, "sm_delay"),
        ("repro ehca-port-race --trace notes", 1, "is not a trace"),
        ("timeline trace -o notes", 1, "is not a timeline"),
        ("timeline notes -o timeline", 1, "is not a trace"),
        ("explore --save notes true", 2, "is not a saved race"),
        ("explore --save new ALL ./no-such-program", 2, "cannot run"),
        ("explore --save new --trace new true", 2, "same file"),
        ("sweep -j 2 --trace trace true", 2, "at once"),
    ],
)
def test_a_refused_command_changes_no_file(hca_emu, tmp_path, earlier, words, status, reason):
    assert reason in hca_emu(*words.replace("ALL", " ".join(RECORD_ALL)).split(), status=status).stderr
    assert contents(tmp_path) == earlier


def test_a_run_replaces_the_outputs_of_an_earlier_one(hca_emu, tmp_path, earlier):
    hca_emu("run", "--link", "roce", *RECORD_ALL, "true", "a long title " * 2000, status=0)
    assert all((tmp_path / kind).read_bytes() != earlier[kind] for kind in KINDS)
    hca_emu("run", *RECORD_ALL, "true", status=0)
    assert "Lost" not in {type(event).__name__ for event in hca.read_trace(tmp_path / "trace")}
    assert (tmp_path / "timeline").read_text().count("</html>") == 1


def test_standard_output_keeps_what_its_file_already_holds():
    with open("log", "w") as log:
        print("before", file=log, flush=True)
        nowhere = ["--pcap", os.devnull, "--timeline", os.devnull]
        subprocess.run(["hca-emu", "run", "--trace", "/dev/stdout", *nowhere, "true"], stdout=log, check=True)
    assert Path("log").read_text().startswith('before\n{"format":"hca-emu-trace"')


def test_a_fifo_takes_a_trace(start):
    os.mkfifo("fifo")
    process = start("true", options=["--trace", "fifo"])
    assert Path("fifo").read_text().endswith('{"type":"end"}\n')
    assert process.wait() == 0


@pytest.mark.parametrize("wrong", KINDS)
def test_a_fabric_that_refuses_one_file_leaves_all_alone(tmp_path, earlier, wrong):
    with pytest.raises(FileExistsError, match="notes: the file exists"):
        hca.Fabric(**{kind: tmp_path / ("notes" if kind == wrong else kind) for kind in KINDS})
    assert contents(tmp_path) == earlier


def test_the_calls_that_write_refuse_other_files(tmp_path, earlier):
    with hca.Fabric() as fabric:
        for write in (fabric.trace.write, fabric.trace.capture, lambda path: hca.write_timeline([], path)):
            with pytest.raises(FileExistsError):
                write(tmp_path / "my_test")
    assert contents(tmp_path) == earlier


def test_one_file_has_one_writer_at_a_time(hca_emu, tmp_path):
    path = tmp_path / "trace"
    with pytest.raises(ValueError, match="trace and pcap name the same file"):
        hca.Fabric(trace=path, pcap=path)
    with hca.Fabric(trace=path) as fabric:
        with pytest.raises(OSError, match="is writing it"):
            fabric.trace.capture(path)
        assert "is writing it" in hca_emu("run", "--trace", path, "true", status=1).stderr
        fabric.trace.note("mine")
    assert "mine" in path.read_text()
    hca_emu("run", "--trace", path, "true", status=0)
