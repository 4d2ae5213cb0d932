import contextlib
import errno
import pickle

import pytest
from endpoints import End

import hca_emu as hca
from hca_emu import Access, Opcode, QPState, QPType
from hca_emu._engine import Cause
from hca_emu._engine.enums import CAUSE_NAMES
from hca_emu.errors import word


def test_a_refused_modify_names_the_attributes_and_changes_nothing(end):
    with pytest.raises(hca.TransitionError) as caught:
        end.qp.modify(state=QPState.INIT, port_num=1, qkey=1)
    refusal = pickle.loads(pickle.dumps(caught.value))
    assert (refusal.errno, refusal.missing, refusal.forbidden) == (errno.EINVAL, ("access", "pkey_index"), ("qkey",))
    assert str(refusal).splitlines() == [
        f"cannot move {end.qp} from RESET to INIT (EINVAL).",
        "  Why: this move also needs access and pkey_index, and does not take qkey on this type of QP.",
        "  Fix: add access and pkey_index; leave out qkey, or let fabric.connect(qp, peer) bring up both ends.",
        "  Nothing changed: the QP is still in RESET.",
    ]
    assert end.qp.state is QPState.RESET


@pytest.mark.parametrize(
    ("call", "code", "words"),
    [
        (lambda e: e.ctx.create_cq(2**21), errno.EINVAL, "max_cqe is 1048575"),
        (lambda e: e.ctx.query_port(2), errno.EINVAL, "port count is 1"),
        (
            lambda e: e.pd.create_qp(QPType.RC, send_cq=e.cq, max_inline_data=513),
            errno.EINVAL,
            "max_inline_data is 512",
        ),
        (lambda e: e.pd.create_qp(8, send_cq=e.cq), errno.EOPNOTSUPP, "type 8"),
        (lambda e: e.pd.create_qp(QPType.RC, send_cq=e.host.open().create_cq(1)), errno.EINVAL, "another context"),
        (lambda e: e.pd.reg_mr(8, Access.REMOTE_WRITE), errno.EINVAL, "need LOCAL_WRITE"),
        (lambda e: e.pd.reg_mr(b"constant"), errno.EFAULT, "read-only"),
        (lambda e: e.pd.reg_mr(memoryview(bytearray(8))[::2]), errno.EFAULT, "contiguous"),
        (lambda e: e.pd.reg_mr(0), errno.EINVAL, "empty"),
        (lambda e: e.pd.create_ah(hca.AddressVector(1, dgid=bytes(16), sgid_index=1)), errno.ENODATA, "slot 0"),
        (lambda e: e.pd.create_srq(4).arm(5), errno.EINVAL, "between 0 and 4"),
        (lambda e: e.pd.advise_mr([e.mr[:8]]), errno.EINVAL, "not paged on demand"),
        (lambda e: e.qp.post_send(e.mr), errno.EINVAL, "is in RESET"),
        (lambda e: e.qp.post_recv(e.mr, wr_id=-1), errno.EINVAL, "out of range"),
        (lambda e: e.qp.modify(state=QPState.RTS), errno.EINVAL, "no transition leads from RESET to RTS"),
        (lambda e: e.qp.attach_mcast(b"\xff" * 16, 0xC000), errno.EINVAL, "only UD"),
        (lambda e: [e.pd.create_qp(QPType.GSI, send_cq=e.cq) for _ in "12"], errno.EBUSY, "already has its QP1"),
    ],
)
def test_a_refusal_has_its_errno_and_the_real_values(end, call, code, words):
    with pytest.raises(hca.Refusal, match=words) as caught:
        call(end)
    assert caught.value.errno == code


def test_a_refused_request_in_a_list_leaves_the_earlier_ones_posted(pair):
    a, b = pair
    with pytest.raises(hca.PostError, match="5 SGEs") as caught:
        a.qp.post(hca.SendWR(Opcode.RDMA_WRITE, [a.mr[:1]] * count, count, b.mr.remote()) for count in (1, 5, 2))
    assert caught.value.index == 1
    assert [wc.wr_id for wc in a.cq.wait()] == [1]


def test_exhaustion_names_the_pool_and_its_holders_and_unwinds(fabric):
    host = fabric.add_host(profile="mthca", num_mtt=64)
    hog = host.open(process=host.add_process("hog")).alloc_pd().reg_mr(256 * 4096)
    pd = host.open().alloc_pd()
    with pytest.raises(hca.ExhaustedError, match=r"(?s)MTT entries.*hog\[2\] holds 256.*num_mtt"):
        pd.reg_mr(129 * 4096)
    hog.close()
    assert pd.reg_mr(129 * 4096).length == 129 * 4096


def test_a_refused_connect_leaves_both_ends_ready_to_try_again(fabric):
    a, b = End(fabric, "a"), End(fabric, "b", profile="mthca")
    with pytest.raises(hca.TransitionError, match="max_dest_rd_atomic is 8"):
        fabric.connect(a.qp, b.qp, max_dest_rd_atomic=8)
    fabric.connect(a.qp, b.qp, timeout=9)
    assert (a.qp.query().path_mtu.bytes, b.qp.query().timeout) == (2048, 9)


def test_objects_of_another_fabric_are_refused(fabric, pair):
    a, _ = pair
    with hca.Fabric() as other:
        stranger = End(other, "stranger")
        for call in (
            lambda: a.qp.post_send(stranger.mr),
            lambda: a.qp.post_recv(stranger.mr),
            lambda: a.pd.create_qp(QPType.RC, send_cq=stranger.cq),
            lambda: a.qp.post_bind(stranger.pd.alloc_mw(), a.mr),
            lambda: fabric.connect(stranger.qp, stranger.qp),
        ):
            with pytest.raises(hca.Refusal, match="another fabric"):
                call()


@pytest.mark.parametrize("odd", [-1, 0, 2**31, 2**32, 2**64 - 1, 2**64, 1.5, "1", None, [], ...], ids=repr)
def test_odd_arguments_give_plain_errors_and_leave_the_fabric_working(fabric, pair, odd):
    a, b = pair
    c = End(fabric, "c")

    def posting(post):
        with End(fabric, None).ctx as ctx:
            qp = next(resource for resource in ctx.resources if isinstance(resource, hca.QueuePair))
            fabric.connect(qp, qp)
            post(qp, qp.pd.reg_mr(64, Access.ALL | Access.MW_BIND))
            fabric.run()

    for call in (
        lambda: c.ctx.create_cq(odd),
        lambda: c.ctx.create_cq(1, channel=odd),
        lambda: c.ctx.alloc_dm(8).read(odd, odd),
        lambda: c.ctx.query_pkey(1, odd),
        lambda: c.cq.resize(odd),
        lambda: c.cq.poll(odd),
        lambda: c.pd.reg_mr(bytearray(8), odd),
        lambda: c.pd.reg_mr(bytearray(8), iova=odd),
        lambda: c.pd.reg_range(odd, 8, 1),
        lambda: c.pd.create_ah(odd),
        lambda: c.pd.create_srq(odd, max_sge=odd),
        lambda: c.pd.create_qp(odd, send_cq=c.cq, max_send_wr=odd),
        lambda: c.pd.alloc_mr(1).map_pages([odd]),
        lambda: c.pd.alloc_fmr(1, max_pages=1).map([odd], odd),
        lambda: c.qp.modify(state=odd),
        lambda: c.qp.modify(state=QPState.INIT, port_num=odd, pkey_index=odd, access=odd),
        lambda: c.host.port.set_pkeys([odd]),
        lambda: fabric.impair(max_delay=odd),
        lambda: posting(lambda qp, mr: qp.post([hca.SendWR(odd, mr[:8], remote=mr.remote())])),
        lambda: posting(lambda qp, mr: qp.post_send(odd)),
        lambda: posting(lambda qp, mr: qp.post_write(hca.SGE(odd, 8, mr.lkey), mr.remote())),
        lambda: posting(lambda qp, mr: qp.post_write(hca.SGE(mr.iova, odd, mr.lkey), mr.remote())),
        lambda: posting(lambda qp, mr: qp.post_read(mr, hca.RemoteAddress(odd, mr.rkey))),
        lambda: posting(lambda qp, mr: qp.post_write(mr, odd)),
        lambda: posting(lambda qp, mr: qp.post_bind(qp.pd.alloc_mw(), mr, offset=odd, length=odd)),
        lambda: posting(lambda qp, mr: qp.post_invalidate(odd)),
    ):
        with contextlib.suppress(hca.Refusal, TypeError, ValueError, IndexError):
            call()
    a.qp.post_write(b"fine", b.mr.remote())
    assert a.cq.wait()[0].ok


@pytest.mark.parametrize("number", [0, 3])
def test_every_cause_of_the_engine_has_words(fabric, number):
    for _ in range(number + 1):
        fabric.faults.drop(optional=True)
    for code in CAUSE_NAMES:
        why, fix = word(fabric.engine, Cause(code, a=number, b=number, c=3, d=number))
        assert why
        assert not set("{}") & set(why + fix)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("host", lambda host: host.fabric.add_device("node0", "hca1")),
        ("name", lambda host: host.fabric.find_links(host)),
        ("process", lambda host: host.open(process="server")),
        ("source", lambda host: host.fabric.sm.path(host, host)),
        ("wc", lambda host: host.open().alloc_pd().create_ah_from_wc([])),
        ("channel", lambda host: host.rdma_cm.create_id(hca.rdmacm.PortSpace.UDP)),
        ("pd", lambda host: host.rdma_cm.resolve(host.address, 1, pd=1)),
        ("record", lambda host: host.sa.get("NodeRecord")),
        ("path", lambda host: host.cm.connect(host, 1, hca.cm.ConnParam(), print)),
        ("handler", lambda host: host.cm.listen(1, None)),
        ("type", lambda host: (ctx := host.open()).alloc_pd().create_qp("RC", send_cq=ctx.create_cq(1))),
        ("mad", lambda host: host.mad.register(0x30).request(b"ping", 1)),
    ],
)
def test_an_argument_of_the_wrong_type_is_named(fabric, name, call):
    with pytest.raises(TypeError, match=f": {name} must be a"):
        call(fabric.add_host())


def test_text_in_place_of_a_number_is_explained(fabric, pair):
    end, _ = pair
    for data in (end.mr, b"inline"):
        with pytest.raises(TypeError, match=r"wr_id, .* must be integers"):
            end.qp.post_send(data, wr_id="first")
    with pytest.raises(TypeError, match="a number of seconds, not '1'"):
        fabric.sleep("1")
