import re
import runpy
from pathlib import Path

import pytest

import hca_emu as hca

ROOT = Path(__file__).parent.parent
EXPECTED = {
    "ipoib_race.py": r"2 dropped.*received \[\].*packets go to LID \d.*answered at 3\d s",
    "hello.py": r"^hello$",
    "late_sm.py": r"INIT, LID 0.*45\.0 s: PORT_ACTIVE.*ACTIVE, LID 1",
    "mad_agent.py": r"Temperature\(sensor=2, celsius=43\) at 1\.0 s.*UNSUPPORTED_ATTRIBUTE",
    "cm_client_server.py": r"nothing listens.*asks for b'motd'.*read b'hello from the server'.*client has gone",
    "qp_states.py": r"needs rq_psn and dest_qp_num.*RETRY_EXC_ERR.*has no QP 0x999.*0\.54 s the QP is in ERR",
    "shared_counter.py": r"counter = 300 after [1-9]\d* retransmissions",
}


@pytest.mark.filterwarnings("always::hca_emu.FindingWarning")
@pytest.mark.parametrize("name", EXPECTED)
def test_an_example_prints_what_it_promises(name, capsys, recwarn):
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    assert re.search(EXPECTED[name], capsys.readouterr().out, re.DOTALL)
    assert [str(warning.message) for warning in recwarn if warning.category is hca.FindingWarning] == []
