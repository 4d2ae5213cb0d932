from hca_emu import Access, MemoryRegion
from hca_emu.lessons import Lesson, Scene, Step


def set_up(scene: Scene) -> None:
    scene.add_connected_qps()
    scene.buffer = bytearray(3 * 4096)


def is_open_to_writes(scene: Scene) -> bool:
    regions = (held for held in scene.peer_pd.users if isinstance(held, MemoryRegion))
    return any(region.buffer is scene.buffer and region.access & Access.REMOTE_WRITE for region in regions)


LESSON = Lesson(
    title="Memory and keys",
    introduction="""
        An HCA reads and writes your memory by itself, so you must tell it beforehand which memory, and who may touch
        it. That is registration. The device gets an entry in its protection table, the MPT, and one entry for each page
        in its translation table, the MTT. You get two keys: an lkey for your own requests, and an rkey to give away.

        Host a has a QP, `qp`, that is connected to `peer` on host b. `buffer` is three pages of b's memory.
        """,
    set_up=set_up,
    steps=[
        Step(
            task="Register `buffer` in `peer_pd`, so that host a may write to it. Call the region `mr`.",
            done=is_open_to_writes,
            hint="The verb is peer_pd.reg_mr(buffer, access). The rights are in hca.Access, and combine with |.",
            answer="mr = peer_pd.reg_mr(buffer, hca.Access.LOCAL_WRITE | hca.Access.REMOTE_WRITE)",
            specification="Remote write access is refused unless local write access comes with it.",
            vendor="On Mellanox cards the lkey and the rkey are the same number, which hides it when you mix them up.",
        ),
        Step(
            task="""
                See how the device finds byte 5000 of the buffer: `mr.walk(mr.iova + 5000)`. Then write b"X" there from
                host a, and wait for the completion on `cq`.
                """,
            done=lambda scene: scene.buffer[5000] == ord("X") and scene.polled(scene.qp, opcode="RDMA_WRITE"),
            hint="mr.remote(offset) is an address and an rkey. Give it to qp.post_write as `to`, then call cq.wait().",
            answer='mr.walk(mr.iova + 5000)\nqp.post_write(b"X", to=mr.remote(5000))\ncq.wait()',
            specification="""
                The responder checks the key, its PD, the rights and the bounds on every access. Host b posted nothing
                and is told nothing.
                """,
            vendor="MPT and MTT are Mellanox's names. The specification says only what must be checked.",
        ),
        Step(
            task="Keep the remote address, close the region, and write to that address again. Poll the result.",
            done=lambda scene: scene.polled(scene.qp, "REM_ACCESS_ERR"),
            hint="Save mr.remote() in a variable before mr.close().",
            answer='stale = mr.remote()\nmr.close()\nqp.post_write(b"Y", to=stale)\ncq.wait()',
            specification="A bad rkey is fatal to a reliable connection: both QPs are now in ERR.",
            vendor="mlx5 keeps a counter in a key's low 8 bits, so an old key fails even when its MPT entry is reused.",
        ),
    ],
)
