"""Turn the engine's causes into sentences."""

import enum
import functools
import string
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from .._engine import FIRST_MULTICAST_LID, Cause, Engine
from .._engine.enums import CAUSE_NAMES, MASK_BITS, Access, Opcode, PortState, QPState, QPType, WCStatus, Why
from .refusals import Refusal, TransitionError, UnsupportedError
from .wording import ON_ETHERNET, WORDING

R = TypeVar("R", bound=Refusal)

_MR_KINDS = (
    "an ordinary region",
    "an on-demand region",
    "a device-memory region",
    "the DMA MR",
    "an FMR",
    "a fast-registration region",
    "a type 1 window",
    "a type 2 window",
)


def listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def counted(noun: str, count: int) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def gid_text(gid: bytes) -> str:
    import ipaddress

    address = ipaddress.IPv6Address(gid)
    return f"::ffff:{address.ipv4_mapped}" if address.ipv4_mapped else str(address)


def mac_of(eth_id: int) -> bytes:
    """The MAC address that the engine's number for an Ethernet port stands for."""
    return b"\x02\xe3\xca" + eth_id.to_bytes(3)


def require_infiniband(engine: Engine, what: str, lacking: str, fix: str = "") -> None:
    if engine.is_ethernet:
        raise UnsupportedError(what, f"the link layer is Ethernet, and RoCE has no {lacking}", fix)


def _keywords(mask: int) -> tuple[str, ...]:
    names = dict(enumerate(MASK_BITS))
    return tuple(names.get(bit, f"mask bit {bit}") for bit in range(mask.bit_length()) if mask >> bit & 1)


def name_in(kind: type[enum.IntEnum], value: int) -> str:
    return next((member.name for member in kind if member == value), str(value))


FORMATS: dict[str, Callable[[int], str]] = {
    "state": functools.partial(name_in, QPState),
    "type": functools.partial(name_in, QPType),
    "opcode": functools.partial(name_in, Opcode),
    "port_state": functools.partial(name_in, PortState),
    "mask": lambda mask: listed(_keywords(mask)),
    "access": lambda flags: "|".join(str(flag.name) for flag in Access if flag & flags) or "local read only",
    "kind": _MR_KINDS.__getitem__,
    "signed": lambda value: str(value - (value >> 63 << 64)),
    "pkey": lambda pkey: f"{pkey:#06x} ({'full' if pkey & 0x8000 else 'limited'} member)",
    **{noun: functools.partial(counted, noun) for noun in ("byte", "port", "request", "completion", "window")},
}


class _Formatter(string.Formatter):
    def format_field(self, value: Any, format_spec: str) -> str:
        if "|" in format_spec:
            return format_spec.split("|")[not value]
        return FORMATS[format_spec](value) if format_spec in FORMATS else format(value, format_spec)


def _attribute_phrases(cause: Cause, from_python: bool) -> dict[str, str]:
    missing, forbidden = listed(_keywords(cause.c)), listed(_keywords(cause.d))
    faults = [missing and f"also needs {missing}", forbidden and f"does not take {forbidden} on this type of QP"]
    mends = [missing and f"add {missing}", forbidden and f"leave out {forbidden}"]
    shortcut = ", or let fabric.connect(qp, peer) bring up both ends" if from_python else ""
    return {
        "wrong_attributes": "this move " + ", and ".join(filter(None, faults)),
        "mend_attributes": "; ".join(filter(None, mends)) + shortcut,
    }


def _ethernet_phrases(engine: Engine, cause: Cause) -> dict[str, str]:
    def port_name(number: int) -> str:
        port = engine.eth_port_names.get(number)
        return "a multicast group" if number == FIRST_MULTICAST_LID else str(port or "an unknown MAC address")

    return {
        "eth_port_a": port_name(cause.a),
        "eth_port_b": port_name(cause.b),
        "gid_ab": gid_text((cause.a << 64 | cause.b).to_bytes(16)),
        "gid_cd": gid_text((cause.c << 64 | cause.d).to_bytes(16)),
    }


def word(engine: Engine, cause: Cause) -> tuple[str, str]:
    """Why it happened, and the fix."""
    name = CAUSE_NAMES[cause.code]
    fields = cause._asdict() | {
        "node": str(engine.node_names.get(cause.node, "the fabric")),
        "qp": f"QP {cause.qpn:#x}",
    }
    if cause.code == Why.WRONG_ATTRIBUTES:
        fields |= _attribute_phrases(cause, from_python=not engine.shared)
    elif Why.DROPPED_BY_RULE <= cause.code <= Why.FAILED_BY_RULE:
        fields["fault"] = str(engine.rule_names[cause.a])
    templates = (engine.is_ethernet and ON_ETHERNET.get(name)) or WORDING[name]
    if engine.is_ethernet or Why.NO_SUCH_GID <= cause.code <= Why.WRONG_SGID:
        fields |= _ethernet_phrases(engine, cause)
    why, fix = (_Formatter().format(template, **fields) for template in templates)
    return why, fix


def refusal_from(kind: type[R], engine: Engine, what: str, errno: int, cause: Cause, note: str = "") -> R:
    refusal = kind(what, *word(engine, cause), errno=errno, note=note)
    if isinstance(refusal, TransitionError) and cause.code == Why.WRONG_ATTRIBUTES:
        refusal.missing, refusal.forbidden = _keywords(cause.c), _keywords(cause.d)
    return refusal


def _paragraph(headline: str, why: str, fix: str) -> str:
    return f"{headline}.\n  Why: {why}." + (fix and f"\n  Fix: {fix}.")


def explain_completion(engine: Engine, subject: str, status: int, cause: Cause) -> str:
    """`subject` names the request, as in "request 7 on QP 0x51"."""
    why, fix = word(engine, cause)
    attempts = counted("attempt", cause.attempts)
    if status == WCStatus.WR_FLUSH_ERR:
        first = f"an earlier request failed with {WCStatus(cause.status)}" if cause.status else "the QP had stopped"
        why = f"{first}: {why}"
    elif status == WCStatus.RNR_RETRY_EXC_ERR:
        why = f"{attempts} got an RNR NAK: {why}"
        fix += ", or raise rnr_retry (7 retries for ever)"
    elif status == WCStatus.RETRY_EXC_ERR and (cause.code, cause.a) == (Why.QP_NOT_READY, QPState.ERR):
        why = f"{attempts} went unanswered: {why}"
        fix = "find out why that QP stopped. It may have received this request first, if the ACK was lost"
    elif status == WCStatus.RETRY_EXC_ERR:
        dropped = "went unanswered" if cause.on_response else f"{'was' if cause.attempts == 1 else 'were'} dropped"
        why = f"{attempts} {dropped}: {why}"
    return _paragraph(f"{subject} ended in {WCStatus(status)}", why, fix)


def explain_event(engine: Engine, headline: str, cause: Cause, detail: str = "") -> str:
    if not cause.code:
        return f"{headline}."
    why, fix = word(engine, cause)
    return _paragraph(headline, why + detail, fix)
