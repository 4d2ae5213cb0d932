from hca_emu import PortState
from hca_emu.lessons import Lesson, Scene, Step
from hca_emu.trace import events


def set_up(scene: Scene) -> None:
    scene.fabric.sm.stop()
    scene.a = scene.fabric.add_host("a")
    scene.a.link.down()
    scene.context = scene.a.open()


def reached(scene: Scene, state: PortState) -> int:
    return scene.saw(events.PortStateChange, host="a", state=state.name)


LESSON = Lesson(
    title="A port from DOWN to ACTIVE",
    introduction="""
        An InfiniBand port does not work just because a cable is in it. A subnet manager, or SM, somewhere on the fabric
        must find it, give it an address, the LID, and switch it on.

        Host a is unplugged, and no SM is running. `context` is a program's handle on a's device.
        """,
    set_up=set_up,
    steps=[
        Step(
            task="Plug in the cable, `a.link`, and `run`. See how far the port gets by itself.",
            done=lambda scene: reached(scene, PortState.INIT),
            hint="A link has up() and down(). context.query_port() is what a program sees.",
            answer="a.link.up()\nrun\ncontext.query_port()",
            specification="In INIT the link is up and the LID is 0. Only subnet management packets pass.",
            vendor="mlx5 reports the move to INIT as a PORT_ERR event.",
        ),
        Step(
            task="Start the SM, `fabric.sm`, and `step` until the port is ACTIVE.",
            done=lambda scene: reached(scene, PortState.ACTIVE),
            hint="fabric.sm.start() takes a moment of virtual time. Afterwards, try context.take_async_events().",
            answer="fabric.sm.start()\nstep\nrun\ncontext.take_async_events()",
            specification="""
                The SM sets the LID, then ARMED, in which a port receives data but sends none, then ACTIVE. Arming every
                port first means that nobody sends to one that is not listening.
                """,
        ),
        Step(
            task="Stop the SM, and see that the port stays up. Then pull the cable, put it back, and `run`.",
            done=lambda scene: (
                reached(scene, PortState.INIT) > 1
                and scene.a.port.state is PortState.INIT
                and not scene.fabric.sm.on_its_way
            ),
            hint="fabric.sm.stop() comes first, or the SM will mend the port.",
            answer="fabric.sm.stop()\na.link.down()\na.link.up()\nrun",
            specification="""
                The SM is not on the data path, so a fabric runs on without one. But a port that flaps is stuck in INIT,
                with its old LID, until an SM comes back.
                """,
            vendor="eHCA and recent mlx4 raise SM_CHANGE when another SM takes over. mthca and mlx5 never do.",
        ),
    ],
)
