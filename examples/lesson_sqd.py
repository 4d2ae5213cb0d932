"""A lesson of your own. Take it with: hca-emu learn examples/lesson_sqd.py"""

from hca_emu.lessons import Lesson, Step


def set_up(scene):
    scene.add_connected_qps()
    scene.peer.post_recv(scene.peer_pd.reg_mr(64))


LESSON = Lesson(
    title="Pausing a send queue",
    introduction="In SQD a QP starts no new send, and keeps those that are posted.",
    set_up=set_up,
    steps=[
        Step(
            task="Move `qp` to SQD, post a send, and `run`.",
            done=lambda scene: scene.qp.state.name == "SQD" and scene.qp.status().sends_unfinished,
            hint="The move needs no other attribute.",
            answer='qp.modify(state=hca.QPState.SQD)\nqp.post_send(b"later")\nrun',
            specification="In SQD the path and the timers may be changed.",
            vendor="The mlx5 profile has no SQD.",
        ),
        Step(
            task="Let the send go, and poll its completion.",
            done=lambda scene: scene.polled(scene.qp),
            answer="qp.modify(state=hca.QPState.RTS)\ncq.wait()",
        ),
    ],
)
