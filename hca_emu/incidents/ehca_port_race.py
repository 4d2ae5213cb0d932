"""Linux 2.6.13 on an IBM eHCA: the SM arrives late, and a later ifconfig oopses."""

from .. import Fabric, Host, Oops, Refusal
from ..ulp import ipoib
from ..ulp.kernel import system_call
from .incident import Incident, Knob, Outcome, kernel_logs

_RETRY_DELAY = 10  # seconds before the administrator tries ifconfig again
_A_DAY = (0, 86_400)


def _load_mad(host: Host, story: list[str]) -> None:
    try:
        host.mad.open()
    except Refusal as refusal:
        story.append(f"ib_mad could not {refusal.what}: {refusal.why}. It undid the port's open, and never retries.")
    else:
        story.append(f"ib_mad opened the port at {host.fabric.now:.1f} s, while it was {host.port.state}.")


def _ifconfig_up(host: Host, interface: ipoib.Interface, story: list[str]) -> None:
    try:
        system_call(host, "ifconfig", interface.up)
    except Refusal as refusal:
        cleanup = "destroyed the QP and left a NULL pointer" if interface.qp is None else "reset the QP and kept it"
        story.append(f"IPoIB could not {refusal.what}: {refusal.why}. Its error path {cleanup}.")
    except Oops as oops:
        story.append(f"The next ifconfig oopsed: {oops}.")
    else:
        assert interface.qp is not None
        story.append(f"{interface.name} opened at {host.fabric.now:.1f} s: IPoIB's QP is in {interface.qp.state}.")
        interface.wait_carrier()
        story.append("It joined the broadcast group, and its carrier came on.")


def _scenario(sm_delay: float, port_act_time: int, nr_ports: int, ifup_delay: float, keep_qp: bool) -> Outcome:
    story: list[str] = []
    with Fabric() as fabric:
        host = fabric.add_host(profile="ehca", device_name="ehca0", port_act_time=port_act_time, nr_ports=nr_ports)
        fabric.sm.start(after=sm_delay)
        loading = fabric.spawn(_load_mad, host, story)
        host.port.wait_active()
        story.append(f"The SM made the port ACTIVE at {fabric.now:.1f} s.")
        loading.join()
        fabric.sleep(ifup_delay)
        interface = ipoib.Interface(host, behaviour=ipoib.LINUX_2005._replace(keeps_qp=keep_qp))
        _ifconfig_up(host, interface, story)
        if not interface.is_up:
            fabric.sleep(_RETRY_DELAY)
            _ifconfig_up(host, interface, story)
        return Outcome(kernel_logs(host), not interface.is_up, story)


EHCA_PORT_RACE = Incident(
    name="ehca-port-race",
    summary="The SM activates an eHCA port after the driver has stopped waiting, and IPoIB oopses on a NULL QP",
    knobs={
        "sm_delay": Knob(45.0, "seconds until the SM starts", _A_DAY),
        "port_act_time": Knob(20, "seconds that the driver waits for the port when it creates QP1", _A_DAY),
        "nr_ports": Knob(2, "-1 makes the driver create QP1 without waiting"),
        "ifup_delay": Knob(43.0, "seconds from the port's activation to the first ifconfig", _A_DAY),
        "keep_qp": Knob(False, "whether a failed IPoIB open resets its QP instead of destroying it"),
    },
    fixes={"nr_ports": -1, "keep_qp": True},
    scenario=_scenario,
    established=(
        "The driver gave up on the port, ib_mad could not create QP1, and the port became active about 45 s late.",
        "43 s after that, firmware refused to move IPoIB's QP to INIT, and a later ifconfig oopsed in ib_modify_qp.",
    ),
    inferred=(
        "Firmware refused because the port had no QP1. The report blames the port's state, but it was active by then.",
        "The failed open destroyed the QP, and the second one passed the NULL pointer that was left.",
    ),
)
