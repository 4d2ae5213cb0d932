import pytest

import hca_emu as hca

NAME = "<script>&"


@pytest.fixture
def qp(fabric):
    ends = [fabric.add_host(name).open() for name in ("a", "b")]
    near, far = (context.alloc_pd().create_qp(hca.QPType.RC, send_cq=context.create_cq(4)) for context in ends)
    fabric.connect(near, far, rnr_retry=0)
    return near


def test_a_qp_shows_its_state_on_the_diagram_and_its_error_in_the_table(qp):
    assert '<g data-state="RTS" class="current">' in qp._repr_html_()
    qp.post_send(b"x")
    qp.send_cq.wait()
    page = qp._repr_html_()
    assert '<g data-state="ERR" class="current">' in page
    assert "had no receive posted" in page


def test_every_kind_of_object_has_a_table_open_or_closed(fabric, qp):
    host, pd = qp.device.host, qp.pd
    resources = [qp, pd.reg_mr(64), pd.create_srq(4), qp.send_cq, pd.create_ah(1), pd]
    for shown in (fabric, host, host.device, host.port, qp.context, *resources):
        assert shown._repr_html_().count("<td") >= 2
    fabric.close()
    for shown in (fabric, host, host.device, host.port, qp.context, *resources):
        assert "<caption" in shown._repr_html_()


def test_names_stay_text(fabric):
    host = fabric.add_host("a")
    context = host.open(process=host.add_process(NAME))
    context.alloc_pd()
    for shown in (context, host.device):
        assert NAME not in shown._repr_html_()
        assert "&lt;script&gt;&amp;" in shown._repr_html_()


def test_a_walk_leads_to_the_byte_that_a_write_changes(qp):
    region = qp.pd.reg_mr(3 * 4096, hca.Access.ALL, iova=0x10_0010)
    loop = qp.pd.create_qp(hca.QPType.RC, send_cq=qp.send_cq)
    qp.device.host.fabric.connect(loop, loop)
    loop.post_write(b"!", to=hca.RemoteAddress(0x10_2005, region.rkey))
    qp.send_cq.wait()
    walk = region.walk(0x10_2005)
    assert (walk.page, walk.page_offset, walk.buffer_offset) == (2, 5, region.buffer.index(b"!"))
    assert region.walk(0x10_0010).mtt_index == walk.mtt_index - 2
    with pytest.raises(hca.Refusal, match="iova"):
        region.walk(0x10_000F)
