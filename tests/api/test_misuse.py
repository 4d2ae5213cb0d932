import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import hca_emu as hca


def test_no_misuse_crashes_or_hangs_the_interpreter():
    spoiling_freed_memory = {"MALLOC_PERTURB_": "165", "PYTHONMALLOC": "debug"}
    command = [sys.executable, Path(__file__).with_name("misuse.py"), "40", "1"]
    result = subprocess.run(command, env=os.environ | spoiling_freed_memory, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    outcomes = dict(pair.split("=") for pair in result.stdout.splitlines()[-1].split())
    assert int(outcomes["accepted"]) > 1000
    assert {"ClosedError", "Refusal", "KeyboardInterrupt", "RuntimeError"} <= outcomes.keys()


def test_another_thread_is_refused_and_changes_nothing(fabric, pair):
    a, b = pair
    errors = []

    def intrude():
        uses = (lambda: a.qp.post_send(a.mr), a.cq.poll, a.qp.close, a.mr.close, fabric.run, fabric.close)
        for use in (*uses, lambda: fabric.sleep(1), lambda: fabric.spawn(print)):
            with pytest.raises(RuntimeError, match="thread that made it") as raised:
                use()
            errors.append(raised.value)

    thread = threading.Thread(target=intrude)
    thread.start()
    thread.join()
    assert len(errors) == 8
    b.qp.post_recv(b.mr)
    a.qp.post_send(a.mr)
    assert a.statuses() == b.statuses() == [hca.WCStatus.SUCCESS]


def test_a_task_can_drive_another_fabric(fabric):
    with hca.Fabric() as other:
        sleeper = other.spawn(other.sleep, 2)
        other.sleep(1)
        fabric.spawn(sleeper.join).join()
        assert (fabric.now, other.now) == (0, 2)
