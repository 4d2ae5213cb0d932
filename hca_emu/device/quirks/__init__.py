"""Where a vendor's driver or firmware has rules that no table of limits can express."""

from typing import TYPE_CHECKING

from ..._engine.enums import EventType

if TYPE_CHECKING:
    from .. import Device, Port


class Quirks:
    """What a device does when it has none. A profile's `driver` chooses a subclass."""

    checks_modifies = False

    def __init__(self, device: "Device") -> None:
        self.device = device

    def define_qp1(self, port: "Port") -> None:
        """May block, and may refuse."""

    def forget_qp1(self, port: "Port") -> None:
        pass

    def check_modify(self, what: str, qp_num: int, port_num: int) -> None:
        """May refuse a modify that the transition table allows."""

    def port_event(self, event: EventType, port: "Port") -> None:
        pass
