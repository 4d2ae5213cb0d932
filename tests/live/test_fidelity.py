"""Corners in which a program must get what it would get from a card and its kernel. See programs/fidelity.c."""

import re
from pathlib import Path

import pytest

CASES = re.findall(r"CASE\((\w+)\)", (Path(__file__).with_name("programs") / "fidelity.c").read_text())


@pytest.mark.parametrize("case", CASES)
def test_a_program_gets_what_linux_would_give(run, build, case):
    run(build("fidelity"), case)


def test_page_protection_holds_where_process_vm_writev_is_forbidden(run, build, sandbox):
    run(build("fidelity"), "a_write_to_a_read_only_on_demand_page_fails", under=[sandbox, "refuse-copies"])


@pytest.mark.hca_strict
@pytest.mark.parametrize("profile", ["mlx4", "mlx5"])
def test_rdma_xclient_sends_inline_data_that_it_did_not_ask_for(between, profile):
    output, received = between("rdma_xserver", "rdma_xclient -s 127.0.10.1", options=["--profile", profile])
    assert "end 0" in output
    assert received > 16
