"""All that differs between the driver of 2005 and today's."""

import enum
from collections.abc import Mapping
from typing import NamedTuple

from ... import EventType


class Flush(enum.Enum):
    LIGHT = enum.auto()  # paths become stale, and groups are joined afresh
    NORMAL = enum.auto()  # carrier goes off, and paths and groups are dropped
    HEAVY = enum.auto()  # the same with a restart of the QP, if the P_Key has moved


class Behaviour(NamedTuple):
    keeps_qp: bool  # a failed open resets the QP; otherwise it destroys it and leaves a NULL pointer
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
