from hca_emu import Access, PortState, QPState, QueuePair
from hca_emu.lessons import Lesson, Scene, Step


def connect_blindly(qp: QueuePair, peer: QueuePair) -> None:
    """As many programs do it: read the peer's LID, and never look at the port's state."""
    lid = peer.context.query_port().lid
    qp.modify(state=QPState.RESET)
    qp.modify(state=QPState.INIT, port_num=1, pkey_index=0, access=Access.NONE)
    qp.modify(
        state=QPState.RTR,
        av=lid,
        dest_qp_num=peer.qp_num,
        rq_psn=0,
        path_mtu=1024,
        min_rnr_timer=12,
        max_dest_rd_atomic=1,
    )
    qp.modify(state=QPState.RTS, sq_psn=0, timeout=14, retry_cnt=2, rnr_retry=7, max_rd_atomic=1)


def set_up(scene: Scene) -> None:
    scene.fabric.sm.start(after=45)
    scene.add_qps()
    scene.context, scene.inbox = scene.pd.context, scene.peer_pd.reg_mr(64)

    def start_up() -> None:
        connect_blindly(scene.qp, scene.peer)
        connect_blindly(scene.peer, scene.qp)
        scene.peer.post_recv(scene.inbox)

    scene.start_up = start_up


LESSON = Lesson(
    title="The port-not-active race",
    introduction="""
        A program starts at boot. On most days the subnet manager has done its work by then. Today the SM will be 45
        seconds late.

        `start_up()` is that program's first act: it reads the two LIDs, takes `qp` and `peer` from RESET to RTS, and
        posts a receive on `peer`. `context` is its handle on a's device.
        """,
    set_up=set_up,
    steps=[
        Step(
            task="Call `start_up()` now.",
            done=lambda scene: scene.entered(scene.peer, "RTS") and not scene.qp.query().av.dlid,
            hint="If time has passed and the ports are ACTIVE, `restart`.",
            answer="start_up()",
            remark="Every modify succeeded, although both ports are in INIT.",
            specification="A change of a port's state does not change the state of any QP.",
            vendor="""
                IBM's eHCA refuses to modify a QP until its port is ACTIVE. `hca-emu repro ehca-port-race` shows how
                that once crashed a kernel.
                """,
        ),
        Step(
            task="Wait until both ports are ACTIVE. Then send something from `qp`, and wait for its completion.",
            done=lambda scene: scene.a.port.state is PortState.ACTIVE and scene.polled(scene.qp, "RETRY_EXC_ERR"),
            hint="context.get_async_event() blocks until the next event. `run` also works, but no program can call it.",
            answer="""
while context.query_port().state != hca.PortState.ACTIVE:
    context.get_async_event().ack()

run
qp.post_send(b"hello")
cq.wait()
""",
            remark="""
                The fabric is healthy now, and the QP still sends to LID 0, which it read 45 seconds ago. The error
                comes long after its cause, and says only that nobody answered.
                """,
        ),
        Step(
            task="Do it in the right order, and get a message through.",
            done=lambda scene: scene.polled(scene.qp, opcode="SEND"),
            hint="The LIDs are there to be read now.",
            answer='start_up()\nqp.post_send(b"hello")\ncq.wait()',
            remark="""
                Open the device, then query the port, then wait for events while it is not ACTIVE. In that order no
                event can slip between the query and the wait. Read LIDs only afterwards, and again after LID_CHANGE.
                """,
        ),
    ],
)
