"""On pyverbs: a port is probed through one context and awaited through another, which misses PORT_ACTIVE."""

from pyverbs.device import Context
from pyverbs.enums import IBV_EVENT_PORT_ACTIVE, IBV_PORT_ACTIVE

import hca_emu as hca

FABRIC = {"sm": False}


def is_active(context):
    return context.query_port(1).state == IBV_PORT_ACTIVE


def await_port(fixed):
    with Context(name="hca0") as probe:
        if is_active(probe):
            return
    with Context(name="hca0") as context:
        if fixed and is_active(context):
            return
        while (event := context.get_async_event()).event_type != IBV_EVENT_PORT_ACTIVE:
            event.ack()
        event.ack()


def run(fabric, fixed):
    host = fabric.add_host()
    fabric.sm.start(after=hca.Between(0.001, 0.005))
    host.run(await_port, fixed)
