from hca_emu.lessons import Lesson, Scene, Step
from hca_emu.trace import events


def set_up(scene: Scene) -> None:
    scene.add_connected_qps(rnr_retry=3, min_rnr_timer=14)
    scene.inbox = scene.peer_pd.reg_mr(64)


LESSON = Lesson(
    title="Receiver not ready",
    introduction="""
        What if a SEND arrives and no receive is posted? The HCA has nowhere to keep it. On a reliable connection it
        answers with an RNR NAK: receiver not ready, try again in so long.

        `qp` and `peer` are connected, with rnr_retry=3 and min_rnr_timer=14, which stands for 1.28 ms. Nothing is
        posted.
        """,
    set_up=set_up,
    steps=[
        Step(
            task='Send b"early" from `qp`, and `step` until the RNR NAK has come back.',
            done=lambda scene: scene.saw(events.PacketDelivered, host="a", kind="RNR_NAK"),
            hint="One step takes the packet to b, and another brings the answer.",
            answer='qp.post_send(b"early")\nstep\nstep',
            specification="""
                The receiver chooses the wait, with min_rnr_timer. The sender chooses how often to try, with rnr_retry.
                Neither program is told.
                """,
        ),
        Step(
            task="Save the message: post `inbox` on `peer` before the retries run out, and wait on `peer_cq`.",
            done=lambda scene: scene.polled(scene.peer, opcode="RECV"),
            hint="If the QP is in ERR already, `undo` takes you back.",
            answer="peer.post_recv(inbox)\npeer_cq.wait()",
            specification="The retry is the same packet with the same PSN. All that a late receive costs is time.",
        ),
        Step(
            task="Now send again, post no receive, and poll how that ends.",
            done=lambda scene: scene.polled(scene.qp, "RNR_RETRY_EXC_ERR"),
            hint="The first send's completion may still be in `cq`.",
            answer='qp.post_send(b"too early")\nrun\ncq.poll()',
            specification="""
                Only the sender goes to ERR. rnr_retry=7 means for ever, so with it a missing receive is a hang, not an
                error. UC and UD have no NAK: they drop the message.
                """,
            vendor="Mellanox cards add their own code to this completion: vendor_err 0x87.",
        ),
    ],
)
