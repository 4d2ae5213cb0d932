"""PORT_ACTIVE comes between the query of the port and the registration of the event handler."""

import hca_emu as hca

FABRIC = {"sm": False}


def load_driver(ctx, link_up, fixed):
    def on_event(event):
        if event.type is hca.EventType.PORT_ACTIVE:
            link_up.set()

    if fixed:
        ctx.on_event = on_event
    if ctx.query_port().state is hca.PortState.ACTIVE:
        link_up.set()
    ctx.on_event = on_event


def run(fabric, fixed):
    host, link_up = fabric.add_host("a"), fabric.event("link_up")
    fabric.sm.start(after=hca.Between(0, 10))
    fabric.sleep(3)  # the host boots
    with host.open() as ctx:
        load_driver(ctx, link_up, fixed)
        link_up.wait()
