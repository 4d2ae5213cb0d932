"""All that differs between the IPoIB of 2005 and today's."""

import enum
from collections.abc import Mapping
from typing import NamedTuple

from ... import EventType


class Flush(enum.Enum):
    """How much a port event makes the interface drop, like `ipoib_flush_level`.

    LIGHT marks paths as stale, and joins groups afresh. NORMAL turns the carrier off, and drops paths and groups. HEAVY
    does that and restarts the QP, if the P_Key has moved.
    """

    LIGHT = enum.auto()
    NORMAL = enum.auto()
    HEAVY = enum.auto()


class Behaviour(NamedTuple):
    """What differs between versions of IPoIB.

    Attributes:
        keeps_qp: Whether a failed open resets the QP. Otherwise it destroys it, and leaves a NULL pointer.
        send_slots: The size of the send queue.
        receive_slots: The size of the receive queue.
        has_connected_mode: Whether connected mode exists.
        flushes: The flush that each port event causes. Other events are ignored.
    """

    keeps_qp: bool
    send_slots: int
    receive_slots: int
    has_connected_mode: bool
    flushes: Mapping[EventType, Flush]


TODAY = Behaviour(
    keeps_qp=True,
    send_slots=128,
    receive_slots=256,
    has_connected_mode=True,
    flushes={
        EventType.SM_CHANGE: Flush.LIGHT,
        EventType.CLIENT_REREGISTER: Flush.LIGHT,
        EventType.PORT_ERR: Flush.NORMAL,
        EventType.PORT_ACTIVE: Flush.NORMAL,
        EventType.LID_CHANGE: Flush.NORMAL,
        EventType.PKEY_CHANGE: Flush.HEAVY,
    },
)

LINUX_2005 = Behaviour(
    keeps_qp=False,
    send_slots=64,
    receive_slots=128,
    has_connected_mode=False,
    flushes=dict.fromkeys((EventType.PORT_ACTIVE, EventType.LID_CHANGE, EventType.SM_CHANGE), Flush.NORMAL),
)
