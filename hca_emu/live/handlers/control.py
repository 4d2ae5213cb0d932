"""What `hca-emu ctl` asks for."""

import os
from collections import Counter
from collections.abc import Callable
from typing import Any

from ..._engine.enums import PortState
from ...device import Device
from ...host import Process
from ...verbs import BaseQP
from ..session import Kernel, Session, handles
from ..wire import Reply

_STATUS_FORMAT = 1


def _link(kernel: Kernel, host: str, up: bool) -> None:
    for port in kernel.host(host).device.ports.values():
        if port.link is not None:
            (port.link.up if up else port.link.down)()


def _sm(kernel: Kernel, running: bool) -> None:
    (kernel.fabric.sm.start if running else kernel.fabric.sm.stop)()


def _device(kernel: Kernel, host: str, remove: bool) -> None:
    device = kernel.host(host).device
    (device.remove if remove else device.fail)()


def _settling(kernel: Kernel) -> bool:
    """Whether the SM is still bringing a port up."""
    hosts = kernel.fabric.hosts.values()
    states = {port.state for host in hosts for device in host.devices for port in device.ports.values()}
    return kernel.fabric.sm.running and not states <= {PortState.DOWN, PortState.ACTIVE}


def _describe_device(device: Device) -> dict[str, Any]:
    ports = [{"number": port.number, "state": port.state.name, "lid": port.lid} for port in device.ports.values()]
    return {"name": device.name, "profile": device.profile.name, "failed": device.failed, "ports": ports}


def _describe_process(process: Process) -> dict[str, Any]:
    held = [resource for context in process.contexts for resource in context.resources]
    qps = [qp for qp in held if isinstance(qp, BaseQP)]
    return {
        "name": process.name,
        "pid": process.pid,
        "objects": Counter(type(thing).__name__ for thing in (*process.contexts, *held)),
        "qps": [{"qp_num": qp.qp_num, "type": qp.type.name, "state": qp.state.name} for qp in qps],
    }


def _status(kernel: Kernel) -> dict[str, Any]:
    sm = kernel.fabric.sm
    processes = [process for session in kernel.sessions for process in session.processes.values()]
    return {
        "format": _STATUS_FORMAT,
        "sm": "running" if sm.running else "starting" if sm.on_its_way else "stopped",
        "hosts": [
            {
                "name": host.name,
                "devices": [_describe_device(device) for device in host.devices],
                "processes": [_describe_process(process) for process in processes if process.host is host],
            }
            for host in kernel.fabric.hosts.values()
        ],
    }


_COMMANDS: dict[str, Callable[..., object]] = {
    "link": _link,
    "sm": _sm,
    "device": _device,
    "settling": _settling,
    "status": _status,
}


@handles
def control(session: Session, body: str) -> Reply:
    import json

    command, arguments = json.loads(body)
    answer = json.dumps(_COMMANDS[command](session.kernel, **arguments))
    fd = os.memfd_create("hca-emu-answer")
    os.pwrite(fd, answer.encode(), 0)
    return Reply(fds=[fd], gives_fds=True)
