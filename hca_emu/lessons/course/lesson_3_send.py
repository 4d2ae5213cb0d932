from hca_emu.lessons import Lesson, Scene, Step
from hca_emu.trace import events

LENGTH = 2500


def set_up(scene: Scene) -> None:
    scene.add_connected_qps(path_mtu=1024)
    scene.message = scene.pd.reg_mr(bytearray(b"rdma " * (LENGTH // 5)))
    scene.inbox = scene.peer_pd.reg_mr(4096)


LESSON = Lesson(
    title="A first SEND",
    introduction=f"""
        A SEND does not say where its bytes go. The receiver decides, by posting buffers to its receive queue ahead of
        time. Each message takes the next one, and each side learns of it from a completion queue.

        `qp` and `peer` are connected, with an MTU of 1024 bytes. `message` is {LENGTH} registered bytes on host a, and
        `inbox` is 4096 on host b. Time stands still unless you wait, or type `step` or `run`.
        """,
    set_up=set_up,
    steps=[
        Step(
            task="Post `inbox` to the receive queue of `peer`.",
            done=lambda scene: scene.saw(events.Posted, host="b", queue="receive"),
            hint="The verb is post_recv. `wr_id` is any number that you want back in the completion.",
            answer="peer.post_recv(inbox, wr_id=1)",
            specification="The buffer is the device's until its completion is polled.",
        ),
        Step(
            task="Post a send of `message` to `qp`. Then `step`, one packet at a time, until it has all arrived.",
            done=lambda scene: scene.saw(events.CompletionQueued, host="b", length=LENGTH),
            hint="Posting only writes to the send queue. Watch the PSNs as the packets leave.",
            answer="qp.post_send(message, wr_id=2)\nstep\nstep\nstep",
            specification="""
                A message is cut at the MTU, and each packet takes a PSN. The receiver completes after the last packet.
                The sender must wait for the acknowledgement too.
                """,
        ),
        Step(
            task="Let the acknowledgement arrive, and poll both `cq` and `peer_cq`. Watch the queues' slots.",
            done=lambda scene: scene.polled(scene.qp) and scene.polled(scene.peer, length=LENGTH),
            hint="`run` lets everything in flight land. poll() returns a list, which may be empty.",
            answer="run\ncq.poll()\npeer_cq.poll()",
            specification="""
                A send's completion says that the peer's HCA has the message, not that any program has seen it. Its slot
                is free only once that completion, or a later one, is polled.
                """,
            vendor="ConnectX can put a short message in the completion entry itself, and copy it out at the poll.",
        ),
    ],
)
