"""A classic race: a LID read before the subnet manager has assigned one. The 45 s pass at once."""

import hca_emu as hca

with hca.Fabric() as fabric:
    host = fabric.add_host("a")
    fabric.sm.start(after=45)
    ctx = host.open()
    print(f"{fabric.now:4.1f} s: the port is {host.port.state}, LID {host.port.lid}")
    while host.port.state is not hca.PortState.ACTIVE:
        event = ctx.get_async_event()
        print(f"{event.time:4.1f} s: {event.type}")
    print(f"{fabric.now:4.1f} s: the port is {host.port.state}, LID {host.port.lid}")
