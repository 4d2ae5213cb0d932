from hca_emu.lessons import Lesson, Scene, Step


def set_up(scene: Scene) -> None:
    scene.add_connected_qps()
    scene.inbox = scene.peer_pd.reg_mr(64)
    for wr_id in range(3):
        scene.peer.post_recv(scene.inbox[wr_id * 8 : wr_id * 8 + 8], wr_id=wr_id)


def has_recovered(scene: Scene) -> bool:
    return b"again" in scene.inbox.buffer and bool(scene.entered(scene.peer, "RTS") and scene.polled(scene.peer))


LESSON = Lesson(
    title="Errors, the flush and recovery",
    introduction="""
        A reliable QP does not survive an error. It goes to ERR and hands back every request that it holds, so that you
        get your buffers again. That is the flush.

        `qp` and `peer` are connected. `peer` has three receives posted, of 8 bytes each, all in `inbox`.
        """,
    set_up=set_up,
    steps=[
        Step(
            task="Post two sends to `qp`: first one of more than 8 bytes, then a short one. Then `run`.",
            done=lambda scene: scene.entered(scene.qp, "ERR") and scene.entered(scene.peer, "ERR"),
            hint="Give each a wr_id, to tell their completions apart.",
            answer='qp.post_send(b"far too long", wr_id=1)\nqp.post_send(b"ok", wr_id=2)\nrun',
            specification="A message is never cut to fit, or spread over two receives. Both ends fail.",
        ),
        Step(
            task="Poll `cq` and `peer_cq`. Which completions tell you the cause?",
            done=lambda scene: scene.polled(scene.qp, "REM_INV_REQ_ERR") and scene.polled(scene.peer, "WR_FLUSH_ERR"),
            hint="Look at the first of each list.",
            answer="cq.poll()\npeer_cq.poll()",
            specification="""
                Only the first error has a cause. The rest are flushes, and so is anything posted from now on. In an
                error completion, only wr_id, status, qp_num and vendor_err mean anything.
                """,
            vendor="Some cards leave the opcode right in a failed completion. Code that relies on it breaks on others.",
        ),
        Step(
            task='Bring both QPs back, and get b"again" into `inbox`. Poll its arrival.',
            done=has_recovered,
            hint="The only way out of ERR is RESET. Then use fabric.connect(qp, peer). The receives are gone.",
            answer="""
qp.modify(state=hca.QPState.RESET)
peer.modify(state=hca.QPState.RESET)
fabric.connect(qp, peer)
peer.post_recv(inbox)
qp.post_send(b"again")
peer_cq.wait()
""",
            specification="""
                RESET forgets the peer and the PSNs, so both ends must agree on them afresh. A failed send on UC or UD
                is milder: it leads to SQE, from which one modify returns to RTS.
                """,
        ),
    ],
)
