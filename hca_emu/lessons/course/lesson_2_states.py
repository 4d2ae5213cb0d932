from hca_emu import QPState
from hca_emu.lessons import Lesson, Scene, Step

PSN = 1000


def set_up(scene: Scene) -> None:
    scene.add_connected_qps(sq_psn=PSN)
    scene.qp.modify(state=QPState.RESET)
    scene.inbox = scene.peer_pd.reg_mr(64)
    scene.peer.post_recv(scene.inbox)


LESSON = Lesson(
    title="From RESET to RTS",
    introduction=f"""
        A new QP can do nothing. Three calls of modify take it to INIT, to RTR (ready to receive) and to RTS (ready to
        send). Each move needs certain attributes and forbids most others. A refused move changes nothing.

        `peer`, on host b, is ready and points at your `qp`. Programs swap three facts over some other channel: the
        port's LID (`b.port.lid`), the QP's number (`peer.qp_num`) and the first packet sequence number, or PSN. Both
        directions start at PSN {PSN}.
        """,
    set_up=set_up,
    steps=[
        Step(
            task="Move `qp` to INIT. Try `qp.modify(state=hca.QPState.INIT)`, and read what the device says.",
            done=lambda scene: scene.entered(scene.qp, "INIT"),
            hint="Ports are numbered from 1, and P_Key slots from 0. `access` is what the peer may do: 0 is enough.",
            answer="qp.modify(state=hca.QPState.INIT, port_num=1, pkey_index=0, access=0)",
            specification="In INIT you may post receives, but packets that arrive are dropped without a word.",
        ),
        Step(
            task="Move it to RTR. This is where you say who the peer is.",
            done=lambda scene: scene.entered(scene.qp, "RTR"),
            hint="`av` may be just the peer's LID. Use path_mtu=1024, min_rnr_timer=12 and max_dest_rd_atomic=1.",
            answer=f"""
qp.modify(state=hca.QPState.RTR, av=b.port.lid, dest_qp_num=peer.qp_num, rq_psn={PSN},
          path_mtu=1024, min_rnr_timer=12, max_dest_rd_atomic=1)
""",
            remark="Nothing has been sent, so the device cannot know whether these values are right.",
        ),
        Step(
            task="Move it to RTS. This is where you say how hard to try.",
            done=lambda scene: scene.entered(scene.qp, "RTS"),
            hint="Most programs use timeout=14, retry_cnt=7, rnr_retry=7 and max_rd_atomic=1.",
            answer=f"""
qp.modify(state=hca.QPState.RTS, sq_psn={PSN}, timeout=14, retry_cnt=7, rnr_retry=7, max_rd_atomic=1)
""",
            specification="A send may be posted only now. Posting one earlier is an error.",
            vendor="mlx4 takes an early send without complaint, so that mistake shows only on another card.",
        ),
        Step(
            task="""
                Prove it: send b"hi", and wait for the completion on `cq`. If one of your values was wrong, go back with
                `undo`, or move the QP to RESET and climb again.
                """,
            done=lambda scene: scene.polled(scene.qp, opcode="SEND") and scene.inbox.buffer.startswith(b"hi"),
            hint="qp.post_send takes bytes, and cq.wait() lets time pass until there is a completion.",
            answer='qp.post_send(b"hi")\ncq.wait()',
            remark="fabric.connect(qp, peer) makes these three moves on both ends. `hca-emu states` draws all moves.",
            specification="Any state may go to RESET, and any but RESET to ERR.",
        ),
    ],
)
