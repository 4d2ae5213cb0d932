import contextlib
import re

import pytest

import hca_emu as hca
from hca_emu.testing import SweepError, sweep


def findings_of(function, **options):
    with pytest.raises(SweepError) as caught:
        sweep(function, **options)
    return caught.value.findings


def careful(fabric):
    with fabric.add_host().open() as ctx:
        pd = ctx.alloc_pd()
        qp = pd.create_qp(hca.QPType.UD, send_cq=ctx.create_cq(4))
        qp.modify(state=hca.QPState.INIT, port_num=1, pkey_index=0, qkey=1)
        qp.post_recv(pd.reg_mr(64))


def careless(fabric):
    ctx = fabric.add_host().open()
    cq = ctx.create_cq(4)
    ctx.alloc_pd().close()
    cq.close()
    ctx.close()


def test_each_creating_verb_is_failed_once_and_careful_code_passes():
    assert [point.call for point in sweep(careful).failed] == [
        *("open_device", "alloc_pd", "create_cq", "create_qp", "reg_mr")
    ]


@pytest.mark.parametrize(
    ("also", "added"),
    [
        (["modify_qp", "posts"], {"modify_qp", "post_recv"}),
        (["allocations"], {f"alloc.{kind}" for kind in ("pd", "cq", "qp", "mpt", "mtt", "pinned", "pages")}),
    ],
)
def test_more_calls_are_failed_on_request(also, added):
    assert {point.call for point in sweep(careful, also=also).failed} - set(hca.faults.names.CREATING_VERBS) == added


def test_a_leak_is_told_once_with_its_line_the_failed_call_and_how_to_repeat_it():
    context, cq = findings_of(careless)
    first = careless.__code__.co_firstlineno
    assert (context.kind, context.place.line, cq.place.line) == ("leak", first + 2, first + 3)
    assert re.search(rf"CQ .* created at .*test_function_sweep.py:{first + 2}$", cq.text)
    assert [again.text for again in findings_of(careless, only=cq.fault)] == [context.text, cq.text]


def test_an_error_path_that_raises_something_else_is_a_crash_unless_it_says_why():
    def ulp(fabric, cause):
        with fabric.add_host().open() as ctx:
            try:
                ctx.alloc_pd()
            except OSError as error:
                raise RuntimeError("no PD") from (error if cause else None)

    assert len(sweep(lambda fabric: ulp(fabric, cause=True)).failed) == 2
    (crash,) = findings_of(lambda fabric: ulp(fabric, cause=False))
    assert (crash.kind, crash.text.split()[0], crash.fault.split()[1]) == ("crash", "RuntimeError", "alloc_pd")


def test_a_task_that_nobody_wakes_is_a_hang():
    def ulp(fabric):
        ready = fabric.event("ready")

        def server():
            with contextlib.suppress(OSError), fabric.add_host().open():
                ready.set()

        fabric.spawn(server)
        ready.wait()

    (hang,) = findings_of(ulp)
    assert (hang.kind, "waits for ready to be set" in hang.text) == ("hang", True)


def test_retrying_for_ever_is_a_hang_when_the_failure_persists():
    def ulp(fabric):
        host = fabric.add_host()
        while True:
            with contextlib.suppress(OSError):
                return host.open().close()
            fabric.sleep(1)

    assert len(sweep(ulp).failed) == 1
    assert [finding.kind for finding in findings_of(ulp, persistent=True, timeout=60)] == ["hang"]


def test_other_tasks_unwind_before_leaks_are_counted():
    def ulp(fabric):
        def server():
            with fabric.add_host().open():
                fabric.sleep(2)

        fabric.spawn(server)
        fabric.sleep(1)
        careful(fabric)
        fabric.run()

    assert sweep(ulp).calls == 6


def test_a_call_in_a_loop_is_failed_at_its_start_and_its_end():
    def ulp(fabric):
        with fabric.add_host().open() as ctx:
            for _ in range(100):
                ctx.alloc_pd()

    assert [point.nth for point in sweep(ulp).failed if point.call == "alloc_pd"] == [1, 2, 100]


def test_a_function_that_fails_by_itself_or_calls_nothing_is_not_swept():
    with pytest.raises(ZeroDivisionError):
        sweep(lambda fabric: 1 / 0)
    with pytest.raises(ValueError, match="nothing to sweep"):
        sweep(lambda fabric: None)


def test_rdma_cm_calls_are_failed_too_and_a_forgotten_id_is_a_leak():
    def ulp(fabric):
        cm_id = fabric.add_host().rdma_cm.create_id()
        cm_id.bind(port=7000)
        with cm_id:
            cm_id.listen()

    (leak,) = findings_of(ulp)
    assert (leak.text.startswith("rdma_cm id"), leak.fault.split()[1]) == (True, "rdma_bind_addr")
