"""What the learner sees: prose, events, and the board of ports and QPs."""

import inspect
import shutil
import textwrap
from collections.abc import Iterator

import click

from .._engine.enums import PortState, QPType
from ..device import Port
from ..errors.causes import counted
from ..fabric import Fabric
from ..render.states import qp_machine
from ..trace import events
from ..verbs import QueuePair

# The learner typed the calls, and the board shows what was posted.
_UNREMARKABLE = (events.VerbCall, events.Refused, events.Posted, events.PoolChange, events.CompletionPolled)
_UNITS = {"µs": 10**3, "ms": 10**6, "s": 10**9}
_TROUBLE = (events.PacketDropped, events.Retry, events.FindingReported)


def _width() -> int:
    return min(shutil.get_terminal_size().columns, 110) - 2


def prose(text: str, label: str = "", colour: str | None = None) -> str:
    """Paragraphs are filled, and indented ones are code."""
    paragraphs = (label + inspect.cleandoc(text)).split("\n\n")
    filled = "\n\n".join(part if part.startswith(" ") else textwrap.fill(part, _width()) for part in paragraphs)
    return click.style(label.rstrip(), fg=colour, bold=True) + filled[len(label.rstrip()) :]


def _clock(time_ns: int) -> str:
    unit, size = next((unit, size) for unit, size in _UNITS.items() if time_ns < 1000 * size or unit == "s")
    return f"{time_ns / size:7.3f} {unit:<2}"


def event_line(event: events.TraceEvent) -> str | None:
    if isinstance(event, _UNREMARKABLE):
        return None
    lead = f"  {_clock(event.time_ns)} {event.host}  "
    line = textwrap.fill(event.summary, _width(), initial_indent=lead, subsequent_indent=" " * len(lead))
    failed = isinstance(event, _TROUBLE) or getattr(event, "explanation", None)
    return click.style(line, fg="red" if failed else None)


def _ladder(names: list[str], current: str) -> str:
    return " ".join(
        click.style(f"[{name}]", fg="cyan", bold=True) if name == current else click.style(name.lower(), dim=True)
        for name in names
    )


def _port_row(port: Port) -> str:
    return f"port {port.number}     {_ladder([state.name for state in PortState], port.state.name)}  LID {port.lid}"


def _slots(used: int, size: int) -> str:
    return "■" * used + "·" * (size - used) if size <= 16 else f"{used}/{size}"


def _qp_rows(qp: QueuePair) -> Iterator[str]:
    status = qp.status()
    yield f"QP {qp.qp_num:<#7x} {_ladder([state.name for state in qp_machine(qp.type).states], qp.state.name)}"
    waiting = sum(cq.pending for cq in {qp.send_cq, qp.recv_cq} if cq)
    yield (
        f"           sends {_slots(status.sends_queued, qp.cap.max_send_wr)}"
        f"  receives {_slots(status.receives_queued, qp.cap.max_recv_wr)}  {counted('completion', waiting)} to poll"
    )


def board(fabric: Fabric) -> dict[str, str]:
    """A panel for each host."""
    panels = {}
    for host in fabric.hosts.values():
        rows = [_port_row(device.port(1)) for device in host.devices]
        for held in (held for device in host.devices for held in device.held_objects()):
            if isinstance(held, QueuePair) and held.type > QPType.GSI:
                rows += _qp_rows(held)
        panels[host.name] = "\n".join(f"  {'' if index else host.name:<3} │ {row}" for index, row in enumerate(rows))
    return panels
