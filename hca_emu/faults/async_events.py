"""Forcing an asynchronous event, with what the real one does to its object."""

from .._engine import Cause
from .._engine.enums import PORT_EVENTS, EventType, Why
from ..core.host import KernelHost
from ..device import Device, Port
from ..verbs import BaseQP, CompletionQueue, SharedReceiveQueue, contexts_of
from ..verbs.qp_state import enter_error

Element = Device | Port | BaseQP | CompletionQueue | SharedReceiveQueue

_BREAK_QP = (EventType.QP_FATAL, EventType.QP_REQ_ERR, EventType.QP_ACCESS_ERR)
_ELEMENTS: dict[EventType, type[Element]] = {
    **dict.fromkeys(PORT_EVENTS, Port),
    EventType.CQ_ERR: CompletionQueue,
    EventType.SRQ_ERR: SharedReceiveQueue,
    EventType.SRQ_LIMIT_REACHED: SharedReceiveQueue,
    EventType.DEVICE_FATAL: Device,
}


def element_type(event: EventType) -> type[Element]:
    return _ELEMENTS.get(event, BaseQP)


def elements_of(host: KernelHost, event: EventType, program: str | None) -> list[Element]:
    """Everything on the host that can have the event."""
    things: list[object] = []
    for device in host.devices:
        contexts = (one for one in contexts_of(device) if program in (None, one.process.name) and not one.from_boot)
        owned = (held for context in contexts for held in context.resources)
        things += [device, *device.ports.values(), *owned]
    return [thing for thing in things if isinstance(thing, element_type(event))]


def force_event(event: EventType, element: Element, rule_id: int) -> bool:
    """False if the element has gone."""
    if isinstance(element, Port):
        assert isinstance(element.node, Device)
        element.node.raise_port_event(event, element)
    elif isinstance(element, Device):
        element.fail()
    elif element.closed or element.device.failed:
        return False
    elif isinstance(element, SharedReceiveQueue) and event is EventType.SRQ_ERR:
        element.fail()
    else:
        cause = Cause(Why.FAILED_BY_RULE, node=element.device.id, a=rule_id)
        element.raise_event(event, cause)
        for qp in element.users if event is EventType.CQ_ERR else [element]:
            if isinstance(qp, BaseQP) and event in (EventType.CQ_ERR, *_BREAK_QP):
                enter_error(qp, cause, raise_fatal=qp is not element)
    return True
