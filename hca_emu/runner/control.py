"""What `hca-emu ctl` asks for."""

import os
from collections import Counter
from typing import TYPE_CHECKING, Any

from ..device import Device, Port
from ..errors import Refusal
from ..errors.causes import gid_text
from ..fabric import Fabric
from ..host import Process
from ..subnet.sm import ports_at
from ..uapi import libc
from ..uapi.explanations import Explanations
from ..uapi.schema import Reply, malformed
from ..uapi.session import Kernel, Session, handles
from ..verbs import BaseQP, QueuePair, contexts_of
from .arguments import with_arguments
from .waits import Waits

if TYPE_CHECKING:
    from ..device.netdev import NetDevice

_STATUS_FORMAT = 1


class ControlledKernel(Kernel):
    """The kernel of a run, which answers `hca-emu ctl` as well as programs."""

    fabric: Fabric

    def __init__(self, fabric: Fabric, explanations: Explanations) -> None:
        super().__init__(fabric, explanations)
        self.waits = Waits(self)


def _describe_port(port: Port) -> dict[str, Any]:
    view: dict[str, Any] = {"number": port.number, "state": port.state.name, "lid": port.lid}
    if port.netdev:
        gids = [{"index": entry.slot, "gid": gid_text(entry.gid), "type": entry.type.label} for entry in port.gids]
        view |= {"mtu": port.netdev.mtu, "gids": gids}
    return view


def _describe_device(device: Device) -> dict[str, Any]:
    ports = [_describe_port(port) for port in device.ports.values()]
    return {"name": device.name, "profile": device.profile.name, "failed": device.failed, "ports": ports}


def _describe_qp(qp: BaseQP) -> dict[str, Any]:
    view: dict[str, Any] = {"qp_num": qp.qp_num, "type": qp.type.name, "state": qp.state.name}
    view["peer"] = None
    if not qp.device.failed and (attributes := qp.query_struct()).dest_qp_num:
        view["peer"] = {"lid": attributes.av.dlid, "qp_num": attributes.dest_qp_num}
        if attributes.av.network:
            view["peer"]["gid"] = gid_text(bytes(attributes.av.dgid))
    caps = qp.cap if isinstance(qp, QueuePair) else None
    view |= {"max_send_wr": caps.max_send_wr if caps else 0, "max_recv_wr": caps.max_recv_wr if caps else 0}
    status = qp.status()._asdict()
    view["error"] = status.pop("first_error")
    return view | status


def _describe_process(process: Process) -> dict[str, Any]:
    held = [resource for context in contexts_of(process) for resource in context.resources]
    qps = [qp for qp in held if isinstance(qp, BaseQP)]
    return {
        "name": process.name,
        "pid": process.pid,
        "objects": Counter(type(thing).__name__ for thing in (*contexts_of(process), *held)),
        "qps": [_describe_qp(qp) for qp in qps],
    }


class _Commands:
    """Each public method is the command of its name."""

    def __init__(self, kernel: ControlledKernel) -> None:
        self._kernel, self._fabric = kernel, kernel.fabric

    def link(self, name: str, up: bool, to: str | None = None) -> None:
        links = self._fabric.find_links(name, to=to)
        # A switch may have a dead HCA among its neighbours, and that link is no reason to leave the rest down.
        for link in [link for link in links if not link.is_dead] or links:
            (link.up if up else link.down)()

    def sm(self, action: str, on: str | None = None, reassign_lids: bool = False) -> None:
        sm = self._fabric.sm
        port = None if on is None else self._fabric.wiring.find_target(on)
        if action == "stop":
            sm.stop()
        elif action == "reregister":
            sm.reregister()
        elif action == "restart" or reassign_lids:
            sm.restart(port=port, reassign_lids=reassign_lids)
        else:
            sm.start(port=port)

    def _netdev(self, name: str, what: str) -> "NetDevice":
        netdev = next((port.netdev for port in ports_at(self._fabric.wiring.find_target(name))), None)
        if netdev is None:
            fix = "name a host or one of its ports, under --link roce"
            raise Refusal(what, f"{name} has no Ethernet interface", fix)
        return netdev

    def address(self, name: str, add: bool, address: str) -> None:
        netdev = self._netdev(name, "change an address")
        (netdev.add_address if add else netdev.remove_address)(address)

    def mtu(self, name: str, mtu: int) -> None:
        self._netdev(name, "set an MTU").mtu = mtu

    def device(self, host: str, remove: bool) -> None:
        device = self._kernel.host(host).device
        (device.remove if remove else device.fail)()

    def is_busy(self) -> bool:
        """Whether a port is still being brought up."""
        return self._fabric.network.busy

    def status(self) -> dict[str, Any]:
        processes = [process for session in self._kernel.sessions for process in session.processes.values()]
        is_roce = self._fabric.engine.is_ethernet
        return {
            "format": _STATUS_FORMAT,
            "link": "roce" if is_roce else "ib",
            "sm": "none" if is_roce else self._fabric.sm.state,
            "hosts": [
                {
                    "name": host.name,
                    "devices": [_describe_device(device) for device in host.devices],
                    "processes": [_describe_process(process) for process in processes if process.host is host],
                }
                for host in self._fabric.hosts.values()
            ],
        }

    def add_fault(self, text: str) -> int:
        return self._fabric.faults.add(text).id

    def faults(self) -> list[dict[str, Any]]:
        return [
            {"id": fault.id, "text": str(fault), "state": fault.state, "matched": fault.matched, "fired": fault.fired}
            for fault in self._fabric.faults
        ]

    def remove_fault(self, number: int | None, count: int | None = None, discard: bool = False) -> None:
        """With a count, a hold only lets that many packets go. With no number, all faults are removed."""
        from ..faults import Hold

        faults = self._fabric.faults
        if number is None:
            faults.clear()
        elif isinstance(fault := faults.numbered(number), Hold):
            fault.discard() if discard else fault.release(count)
        elif count is None and not discard:
            fault.remove()
        else:
            raise Refusal(f"let go of the packets of `{fault}`", "it is not a hold", "remove it instead")

    def complaints(self) -> list[str]:
        return self._fabric.faults.complaints()


def _read(body: str) -> tuple[str, dict[str, Any]]:
    import json

    try:
        request = json.loads(body)
        os.fsencode(json.dumps(request, ensure_ascii=False, allow_nan=False))  # text that no reply could quote
    except (ValueError, RecursionError) as error:
        raise malformed(str(error)) from None
    match request:
        case [str(command), dict(arguments)] if command == "wait" or (command in vars(_Commands) and command[0] != "_"):
            return command, arguments
    raise malformed("it is not a command of `hca-emu ctl` with its arguments")


@handles
def control(session: Session, body: str) -> Reply:
    import json

    command, arguments = _read(body)
    kernel = session.kernel
    assert isinstance(kernel, ControlledKernel)
    if command == "wait":
        return Reply(fds=[with_arguments(kernel.waits.begin, arguments)()], gives_fds=True)
    answer = json.dumps(with_arguments(getattr(_Commands(kernel), command), arguments)())
    fd = libc.memfd_create("hca-emu-answer")
    os.pwrite(fd, answer.encode(), 0)
    return Reply(fds=[fd], gives_fds=True)
