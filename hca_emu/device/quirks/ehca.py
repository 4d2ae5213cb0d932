"""IBM's eHCA, whose driver and firmware tie a port's use to its QP1."""

from collections import Counter
from typing import TYPE_CHECKING

from ..._engine.enums import EventType, PortState
from ...errors import Refusal, TransitionError
from ..node import Port
from . import Quirks

if TYPE_CHECKING:
    from ..device import Device


class EhcaQuirks(Quirks):
    """Firmware counts a port as usable once the SM has activated it and while it has a QP1.

    A host is taken to have booted with a QP1 on each port, until code creates its own in that one's place.
    """

    checks_modifies = True
    _H_HARDWARE = -1
    _H_R_STATE = -45
    _DEFERRED_MODIFIES = 4

    def __init__(self, device: "Device") -> None:
        super().__init__(device)
        self._without_qp1: set[int] = set()
        self._deferred: Counter[tuple[int, int]] = Counter()
        self._log = device.log.write
        self._log("eHCA Infiniband Device Driver", "info")

    def define_qp1(self, port: Port) -> None:
        profile = self.device.profile
        self._without_qp1.add(port.number)
        if profile.nr_ports >= 0:
            polls = 0
            while port.state is not PortState.ACTIVE and polls < profile.port_act_time:
                self.device.scheduler.sleep(1)
                polls += 1
            # The driver judges by its counter, so a port that came up in the last second still fails.
            if polls == profile.port_act_time:
                raise self._give_up(port)
        self._without_qp1.remove(port.number)

    def _give_up(self, port: Port) -> Refusal:
        seconds = self.device.profile.port_act_time
        refusal = Refusal(
            f"create QP1 on {port}",
            f"the port was not ACTIVE at any of the driver's {seconds} checks, one second apart",
            "start the SM sooner, raise port_act_time, or set nr_ports=-1 so that the driver does not wait",
        )
        self._log(f"ehca_define_sqp HCAD_ERROR Port {port.number} is not active.")
        self._log(f"ehca_create_qp HCAD_ERROR ehca_define_sqp() failed rc={self._H_HARDWARE % 2**64:x}")
        self._log(f"ehca_create_qp <<< failed ret={-refusal.errno % 2**32:x}")
        return refusal

    def forget_qp1(self, port: Port) -> None:
        self._without_qp1.add(port.number)
        for qp_num in (0, 1):
            del self._deferred[port.number, qp_num]

    def check_modify(self, what: str, qp_num: int, port_num: int) -> None:
        port = self.device.ports[port_num]
        has_qp1, state = port_num not in self._without_qp1, port.state
        if has_qp1 and state is PortState.ACTIVE:
            return
        # Autodetect reports a few modifies of a special QP as done. No packet can tell that they are applied early.
        if (
            qp_num <= 1
            and self.device.profile.nr_ports < 0
            and self._deferred[port_num, qp_num] < self._DEFERRED_MODIFIES
        ):
            self._deferred[port_num, qp_num] += 1
            return
        code = f"{self._H_R_STATE % 2**64:x}"
        self._log("plpar_hcall_7arg_7ret HCAD_ERROR HCALL77_IN r3=168")
        self._log(f"plpar_hcall_7arg_7ret HCAD_ERROR HCALL77_OUT r3={code}")
        self._log(f"internal_modify_qp HCAD_ERROR hipz_h_modify_qp() failed rc={code} qp_num={qp_num:x}")
        raise TransitionError(
            what,
            f"eHCA firmware needs an ACTIVE port that has its QP1, and {port} is {state}"
            + ("" if has_qp1 else " and has no QP1"),
            "wait for PORT_ACTIVE" if has_qp1 else "open the port's MAD layer again, which creates QP1",
        )

    def port_event(self, event: EventType, port: Port) -> None:
        if event is EventType.PORT_ACTIVE:
            self._log(f"ehca_parse_ec EHCA port {port.number} is available.", "info")
        elif event is EventType.PORT_ERR:
            self._log(f"ehca_parse_ec EHCA port {port.number} is unavailable.")
