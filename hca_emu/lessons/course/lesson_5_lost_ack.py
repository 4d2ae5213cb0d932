from hca_emu import Access
from hca_emu.lessons import Lesson, Scene, Step
from hca_emu.trace import events


def set_up(scene: Scene) -> None:
    scene.add_connected_qps(timeout=14, retry_cnt=2)
    scene.counter = scene.peer_pd.reg_mr(8, Access.LOCAL_WRITE | Access.REMOTE_ATOMIC)
    scene.old = scene.pd.reg_mr(8)
    scene.fabric.faults.drop(src=scene.b, times=1)


LESSON = Lesson(
    title="A lost ACK, and the retry",
    introduction="""
        A sender that hears nothing cannot tell whether its request was lost or only the answer. It sends again in
        either case, so the responder must know a repeat when it sees one.

        `qp` and `peer` are connected, with timeout=14 and retry_cnt=2. `counter` is 8 bytes on host b, and `old` is 8
        on host a. The fabric will lose the next packet that b sends.
        """,
    set_up=set_up,
    steps=[
        Step(
            task="Add 1 to the counter with an atomic, and `step` until the answer is lost. Look at `counter.buffer`.",
            done=lambda scene: any(scene.counter.buffer) and scene.saw(events.PacketDropped),
            hint="qp.post_fetch_add(into, target, add) puts the old value in `into`. The target is counter.remote().",
            answer="qp.post_fetch_add(old, counter.remote(), 1)\nstep\ncounter.buffer",
            remark="The add has happened, and the requester does not know it.",
        ),
        Step(
            task="`step` until the request completes, and poll it. Watch the clock, the PSN and the counter.",
            done=lambda scene: scene.polled(scene.qp, opcode="FETCH_ADD"),
            hint="The timer runs for 4.096 µs times 2 to the power of `timeout`.",
            answer="step\nstep\nstep\ncq.poll()\ncounter.buffer",
            specification="""
                A PSN behind the one expected marks a duplicate. A duplicate SEND or WRITE is only acknowledged, and an
                atomic gets the saved answer, so the counter went up once.
                """,
            vendor="A card may wait up to four times as long as it was asked to. This one is exact.",
        ),
        Step(
            task="Cut b's cable with `b.link.down()`, add 1 again, and poll how that ends.",
            done=lambda scene: scene.polled(scene.qp, "RETRY_EXC_ERR"),
            hint="cq.wait() waits out the retries.",
            answer="b.link.down()\nqp.post_fetch_add(old, counter.remote(), 1)\ncq.wait()",
            remark="""
                Running out of retries does not mean that the request was not executed. Had all three answers been lost,
                the completion would be the same.
                """,
        ),
    ],
)
