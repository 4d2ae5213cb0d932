"""Every command that reads a user's file says what a binary one is."""

import bz2
import gzip
import lzma
import random

import pytest
from click.testing import CliRunner

from hca_emu import Topology
from hca_emu.cli import main
from hca_emu.cli.config import read_config
from hca_emu.cli.run import run
from hca_emu.host.pages import MemoryState

TEXT = b"format = 1\n" * 50
FILES = {
    "compressed with gzip": gzip.compress(TEXT),
    "compressed with xz": lzma.compress(TEXT),
    "compressed with bzip2": bz2.compress(TEXT),
    "a systemd journal": b"LPKSHHRH" + TEXT,
    "a binary file": random.Random(0).randbytes(2000),
    "not UTF-8 text": bytes(2000),
}


@pytest.fixture(params=FILES)
def binary(request, tmp_path):
    (tmp_path / "input").write_bytes(FILES[request.param])
    return str(tmp_path / "input"), request.param


@pytest.mark.parametrize("command", ["diagnose", "profile from-devinfo", "profile show", "timeline"])
def test_a_command_names_the_format(binary, command):
    path, words = binary
    result = CliRunner().invoke(main, [*command.split(), path])
    assert result.exit_code == 1
    assert f"{path} is " in result.output
    assert words in result.output


@pytest.mark.parametrize("read", [Topology.read, MemoryState.from_log, lambda path: list(read_config(run, path))])
def test_a_file_for_a_run_names_the_format(binary, read):
    path, words = binary
    with pytest.raises(ValueError, match=words):
        read(path)


def test_a_config_cannot_give_an_option_under_two_spellings(tmp_path):
    (tmp_path / "run.toml").write_text("format = 1\nsm-delay = 1\nsm_delay = 2")
    with pytest.raises(ValueError, match="sm-delay and sm_delay are the same option"):
        list(read_config(run, str(tmp_path / "run.toml")))
