import re

import pytest
from click.testing import CliRunner

import hca_emu as hca
from hca_emu.cli.repro import repro
from hca_emu.incidents import INCIDENTS
from hca_emu.ulp import ipoib

RACE = INCIDENTS["ehca-port-race"]


def run(*args):
    return CliRunner().invoke(repro, args)


def test_the_log_has_the_reports_lines_in_the_reports_order():
    lines = [
        "[   20.000000] ehca_define_sqp HCAD_ERROR Port 1 is not active.",
        "failed ret=ffffffea",
        "ib_mad: Couldn't create ib_mad QP1",
        "ib_mad: Couldn't open ehca0 port 1",
        "EHCA port 1 is available.",
        "hipz_h_modify_qp() failed rc=ffffffffffffffd3 qp_num=8",
        "ib0: failed to modify QP to init, ret = -22",
        "ib0: ipoib_qp_create returned -22",
        "Oops: Kernel access of bad area",
        ".ib_modify_qp",
        ".ipoib_qp_create",
        ".ipoib_ib_dev_open",
        ".ipoib_open",
        "Cause",
        "Established by the report",
        "Inferred",
    ]
    assert re.search(".*".join(map(re.escape, lines)), run("ehca-port-race").output, re.DOTALL)


@pytest.mark.parametrize("option", ["--set=sm_delay=5", "--set=port_act_time=60", "--fixed"])
def test_each_remedy_ends_with_the_qp_in_rts(option):
    output = run("ehca-port-race", option).output
    assert "IPoIB's QP is in RTS" in output
    assert "ERROR" not in output


@pytest.mark.parametrize("wait", [5, 20])
def test_the_outcome_flips_at_the_drivers_last_check(wait):
    failed = [RACE.run(port_act_time=wait, sm_delay=wait - 1 + offset).failed for offset in (-0.01, 0.01, 0.9)]
    assert failed == [False, True, True]


def test_keeping_the_qp_removes_only_the_oops():
    outcome = RACE.run(keep_qp=True)
    assert (outcome.failed, "Oops" in outcome.log, str(outcome.log).count("failed to modify")) == (True, False, 2)


def test_the_failed_open_leaks_nothing_and_opening_again_mends_the_port():
    with hca.Fabric() as fabric:
        device = fabric.add_host(profile="ehca").device
        fabric.sm.start(after=45)
        with pytest.raises(hca.Refusal, match="30 checks"):
            device.host.mad.open()
        assert (device.contexts, device.mappings) == ([], {})
        fabric.run()
        interface = ipoib.Interface(device.host)
        with pytest.raises(hca.TransitionError, match="has no QP1"):
            interface.up()
        device.host.mad.open()
        interface.up()
        interface.wait_carrier()
        assert interface.qp.state is hca.QPState.RTS


def test_other_cards_have_no_such_race():
    with hca.Fabric(sm=False) as fabric:
        mad = fabric.add_host(profile="mthca").mad
        mad.open()
        assert [qp.state for port in mad.ports.values() for qp in port.queues.qps] == [hca.QPState.RTS] * 4


def test_with_no_name_it_lists_incidents_and_knobs():
    assert re.search(r"ehca-port-race.*--set sm_delay=45", run().output, re.DOTALL)


@pytest.mark.parametrize(
    ("setting", "words"),
    [("delay=1", "no knob"), ("sm_delay=soon", "a number"), ("sm_delay=-1", "between 0"), ("nr_ports=7", "one of")],
)
def test_a_bad_knob_is_refused_with_its_cause(setting, words):
    result = run("ehca-port-race", "--set", setting)
    assert result.exit_code == 2
    assert words in result.output
