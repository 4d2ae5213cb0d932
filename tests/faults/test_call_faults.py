import errno

import pytest
from transport.rig import End, pair, statuses

import hca_emu as hca


def errnos_of(call, count):
    results = []
    for _ in range(count):
        try:
            call()
        except hca.Refusal as refusal:
            results.append(refusal.errno)
        else:
            results.append(0)
    return results


@pytest.mark.parametrize(
    ("options", "failed"),
    [
        ({"nth": 2}, [0, 1, 0, 0]),
        ({"after": 2}, [0, 0, 1, 1]),
        ({"times": 2}, [1, 1, 0, 0]),
        ({"at_call": ("reg_mr", 3), "times": 1}, [0, 0, 1, 0]),
    ],
)
def test_the_chosen_calls_fail(fabric, options, failed):
    end = End(fabric.add_host())
    fabric.faults.fail("ibv_reg_mr", "eperm", **options)
    assert errnos_of(lambda: end.pd.reg_mr(64), 4) == [errno.EPERM * hit for hit in failed]


def test_a_predicate_sees_the_arguments_and_other_hosts_are_spared(fabric):
    a, b = pair(fabric)
    fabric.faults.fail("create_cq", host=a.host, when=lambda call: call.arguments["cqe"] > 100)
    assert (a.ctx.create_cq(100).cqe, b.ctx.create_cq(101).cqe) == (100, 101)
    with pytest.raises(hca.Refusal, match="the fault `fail create_cq ENOMEM host=node0"):
        a.ctx.create_cq(101)


def test_a_failed_post_posts_nothing(fabric):
    a, b = pair(fabric)
    fabric.faults.fail("post_send", nth=1)
    assert errnos_of(lambda: a.qp.post_write(a.mr[:8], b.mr.remote()), 2) == [errno.ENOMEM, 0]
    assert statuses(a.sent()) == ["SUCCESS"]


def test_a_link_goes_down_at_the_nth_call(fabric):
    a, b = pair(fabric)
    fabric.faults.flap(a.host, at_call=("post_send", 2))
    ends = []
    for _ in range(2):
        a.qp.post_write(b"x", b.mr.remote())
        ends += statuses(a.sent())
    assert ends == ["SUCCESS", "RETRY_EXC_ERR"]


def test_chance_follows_the_seed():
    def run(seed):
        with hca.Fabric(seed=seed) as fabric:
            ctx = fabric.add_host().open()
            fabric.faults.fail("alloc_pd", chance=0.5)
            return errnos_of(ctx.alloc_pd, 40)

    assert run(1) == run(1) != run(2)
